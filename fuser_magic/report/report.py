"""The report of one run."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from fuser_magic.report.records import RunRecord


class Report:
    def __init__(self, record: RunRecord) -> None:
        self.record = record

    @cached_property
    def kernels(self) -> list[dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for launched in self.record.launched:
            for planned, (launches, seconds) in zip(launched.program.kernels, launched.tallies):
                entry = found.setdefault(planned.key, {"planned": planned, "launches": 0, "seconds": 0.0})
                entry["launches"] += launches
                entry["seconds"] += seconds
        return list(found.values())

    def to_dict(self) -> dict[str, Any]:
        kernels = [
            {"scheduler": k["planned"].nest.schedule.scheduler, "launches": k["launches"], "seconds": k["seconds"]}
            for k in self.kernels
        ]
        unfused = [{"line": u.line, "op": u.op, "reason": u.reason, "seconds": u.seconds} for u in self.record.unfused]
        return {"kernels": kernels, "unfused": unfused, "compiled": self.record.compiled}
