"""pandas: numeric Series, and the columns of a DataFrame."""

from __future__ import annotations

import operator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fuser_magic.frontend.interop.labels import ALIGNING, Labelled, call_on_templates, data_of
from fuser_magic.frontend.interop.series_values import ONLY_PLAIN_REDUCTIONS, REDUCTIONS, goes_to_numexpr, rule_for
from fuser_magic.frontend.interop.wrapper import Wrapper, is_shape_query, member_name, shape_query
from fuser_magic.frontend.ops.operators import IN_PLACE
from fuser_magic.frontend.trace import meta_arrays
from fuser_magic.frontend.trace.breaks import GraphBreak
from fuser_magic.frontend.trace.classes import NUMBERS
from fuser_magic.frontend.trace.table import operation
from fuser_magic.frontend.trace.trace import Trace
from fuser_magic.frontend.trace.values import Array, Guarded, Method, Property, Value, kind_of
from fuser_magic.program.ir import Call


class Series(Labelled):
    """The label template is a Series of one element, whose index is named after the variable with the real index."""

    kind, rank = pd.Series, 2
    is_viewed = False  # whether an ndarray shares its memory

    def existing_data(self) -> Array:
        assert self.guarded
        guards = self.trace.guards
        if (dtype := guards.ask(_unsupported_dtype, self.guarded)) is not None:
            raise GraphBreak(f"pandas handles a Series of dtype {dtype} itself")
        if guards.ask(_takes_infinity_for_missing, self.guarded):
            raise GraphBreak("pandas is set to take infinity for a missing value")
        if not isinstance(data := self.trace.lift(guards.load(getattr, self.guarded, "values")), Array):
            raise GraphBreak("pandas keeps the data in something other than a plain NumPy array")
        return data

    @cached_property
    def template(self) -> Guarded:
        """Series that share an index get templates that share one, since pandas then takes its fast paths."""
        t, dtype = self.trace, self.data.dtype
        for other in t.wrappers.values():
            if isinstance(other, Series) and "template" in vars(other) and t.guards.same(other.index, self.index):
                return call_on_templates(t, _new_template, self.guarded, dtype, other.template)
        return call_on_templates(t, _new_template, self.guarded, dtype, str(t.guards.operand(self.index)))

    @cached_property
    def index(self) -> Guarded:
        return self.trace.guards.load(getattr, self.guarded, "index")

    @cached_property
    def first_index(self) -> Guarded:
        """An index with the same labels that exists before the region does."""
        return self.index

    def filled(self, data: Value) -> Call:
        return Call(_series, (data, self.index, self.template))

    def operate(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        t, name, operands = self.trace, member_name(function), (*args, *kwargs.values())
        if is_shape_query(function):
            return shape_query(t, function, self.data)
        if (name in ("values", "to_numpy") or function is np.asarray) and len(operands) == 1:
            return self._as_ndarray(function)
        if function is np.where and not kwargs:  # NumPy sees only arrays here, and aligns nothing
            return t.perform(function, *map(data_of, args))
        if function in IN_PLACE:
            return self._update(function, *args)
        self.refuse_positional_out(function, args)
        self.check_arguments(rule := rule_for(function) or self.refuse(function), function, *args, **kwargs)
        for operand in operands:
            self._check_operand(operand, is_option=name in ("astype", *REDUCTIONS))
        templates = {key: self._template_of(value) for key, value in kwargs.items()}
        template = call_on_templates(t, function, *map(self._template_of, args), **templates)
        if name in REDUCTIONS and template.kind is not np.float64:
            raise GraphBreak(ONLY_PLAIN_REDUCTIONS)
        if name not in REDUCTIONS and template.kind is not pd.Series:
            self.refuse(function)
        if (dtype := t.guards.ask(_unsupported_dtype, template)) is not None:
            raise GraphBreak(f"pandas makes a Series of dtype {dtype} itself")
        data = rule(t, *map(data_of, args), **{key: data_of(v) for key, v in kwargs.items()})
        series = [operand for operand in operands if isinstance(operand, Series)]
        return data if name in REDUCTIONS else self._result(data, template, series)

    def _check_operand(self, operand: Value, is_option: bool) -> None:
        guards = self.trace.guards
        if isinstance(operand, Series):
            if operand.data.shape != self.data.shape:
                raise GraphBreak(ALIGNING)
            mine, theirs = self.first_index, operand.first_index
            if mine is not theirs and not guards.ask(_are_equal, mine, theirs):
                raise GraphBreak(ALIGNING)
        elif isinstance(operand, Array):
            if operand.dtype.kind == "c" or not (operand.is_scalar or operand.shape == self.data.shape):
                raise GraphBreak("an array beside a Series must be real, and have its length")
        elif is_option:
            guards.known(operand)
        elif (kind := kind_of(operand)) not in (*NUMBERS, type(None)) or issubclass(kind, complex | np.complexfloating):
            raise GraphBreak(f"an operand of the Series is a {kind.__name__}")

    def _template_of(self, operand: Value) -> Value:
        if isinstance(operand, Array):
            return operand.dtype.type(1) if operand.is_scalar else self.trace.guards.fixed(np.ones(1, operand.dtype))
        return operand.template if isinstance(operand, Series) else operand

    def _result(self, data: Array, template: Guarded, operands: list[Series]) -> Series:
        t, guards = self.trace, self.trace.guards
        index_name = guards.ask(_index_name, template)
        sources = [series for series in operands if guards.ask(_index_name, series.template) == index_name]
        if not sources:
            raise GraphBreak("pandas makes this result in a way of its own")
        same = next((series for series in sources if guards.ask(_share_index, series.template, template)), None)
        result = Series(t)
        result.data, result.template, result.first_index = data, template, sources[0].first_index
        result.index = same.index if same else call_on_templates(t, Method(pd.Index, "view"), sources[0].index)
        if data.dtype != (dtype := guards.ask(getattr, template, "dtype")):
            if not goes_to_numexpr(t, data.size):
                raise GraphBreak(f"pandas gives {dtype} here, where NumPy gives {data.dtype}")
            result.template = call_on_templates(t, _new_template, template, data.dtype, template)
        return result

    def _as_ndarray(self, function: Any) -> Value:
        if self.guarded:
            _ = self.data  # refuses extension dtypes
            return self.ask(function)
        self.is_viewed = True
        is_writeable = self.trace.guards.ask(_gives_writeable, function, self.template)
        return self.data if is_writeable else self.trace.perform(_read_only, self.data)

    def _update(self, function: Any, target: Value, operand: Value) -> Value:
        if not isinstance(target, Series) or target.guarded or target.is_viewed:
            raise GraphBreak("pandas updates a Series in place itself, since others may share its memory")
        plain = getattr(operator, f"__{function.__name__.removeprefix('i')}__")
        data = self.trace.perform(plain, target, operand).data
        updated = call_on_templates(self.trace, _updated, function, target.template, self._template_of(operand))
        result = self._result(data, updated, [target])
        target.data, target.template, target.index = data, updated, result.index
        return target


class DataFrame(Wrapper):
    kind, rank = pd.DataFrame, 2

    def operate(self, function: Any, *args: Value, **kwargs: Value) -> Value:
        if function is len:
            return self.trace.guards.call(len, self.guarded)
        if function is operator.getitem and args[0] is self and kind_of(args[1]) in (str, int):
            return self._column(args[1], function, args[1])
        if isinstance(function, Property) and not hasattr(self.kind, function.name):
            return self._column(function.name, function)
        if function is operator.setitem:
            raise GraphBreak("pandas assigns into a DataFrame itself")
        raise GraphBreak("work on a whole DataFrame is left to pandas; work on its columns fuses")

    def _column(self, key: Value, function: Any, *args: Value) -> Value:
        if not self.trace.guards.ask(_is_one_column, self.guarded, key):
            raise GraphBreak("the key does not name exactly one column")
        return self.ask(function, *args)


def _is_one_column(frame: Any, key: Any) -> bool:
    columns = frame.columns
    return bool(columns.nlevels == 1 and key in columns and isinstance(columns.get_loc(key), int))


def _new_template(series: Any, dtype: Any, indexed: Any) -> Any:
    """`indexed` is a template whose index the new one shares, or the name for a new index."""
    index = pd.RangeIndex(1, name=indexed) if isinstance(indexed, str) else indexed.index
    return _series(np.ones(1, dtype), index, series)


def _series(data: Any, index: Any, model: Any) -> Any:
    """A Series with the name, attributes and flags of `model`."""
    series = pd.Series(data, index=index, name=model.name, copy=False)
    return series.__finalize__(model)


def _updated(function: Any, template: Any, operand: Any) -> Any:
    return function(_series(template.to_numpy(copy=True), template.index, template), operand)


def _unsupported_dtype(series: Any) -> str | None:
    """The name of the dtype if kernels do not support it, and otherwise None."""
    return None if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf" else str(series.dtype)


def _takes_infinity_for_missing(series: Any) -> bool:
    return bool(pd.isna(np.inf))


def _are_equal(index: Any, other: Any) -> bool:
    return bool(index.equals(other))


def _index_name(template: Any) -> Any:
    return template.index.name


def _share_index(first: Any, second: Any) -> bool:
    return first.index is second.index


def _gives_writeable(function: Any, template: Any) -> bool:
    return meta_arrays.is_writeable(function(template))


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


@operation("", _read_only)
def _view_read_only(t: Trace, array: Array) -> Array:
    return t.view(array, _read_only)


WRAPPERS = {pd.Series: Series, pd.DataFrame: DataFrame}
