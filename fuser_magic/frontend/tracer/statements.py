"""Evaluates statements abstractly. A branch on guarded values is specialised, and a short loop is unrolled."""

from __future__ import annotations

import ast
import operator
import sys
from collections.abc import Sequence
from types import ModuleType

from fuser_magic.frontend.source.steps import steps_of
from fuser_magic.frontend.trace.breaks import ExpectedError, GraphBreak, ScalarBreak
from fuser_magic.frontend.trace.places import Place
from fuser_magic.frontend.trace.trace import is_shorter
from fuser_magic.frontend.trace.values import Guarded, Value, kind_of
from fuser_magic.frontend.tracer.attributes import load_attribute, place_of_attribute
from fuser_magic.frontend.tracer.expressions import MOST_UNROLLED, Expressions

_MOST_UNROLLED_NODES = 600


class Returned(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class _Jump(Exception):
    def __init__(self, node: ast.Break | ast.Continue) -> None:
        self.leaves_loop = isinstance(node, ast.Break)


class Statements(Expressions):
    def execute(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            evaluator = self.within(self.scope)
            for step in steps_of(statement):
                evaluator.visit(step.node)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self.t.name(value, name, is_inner=not self.scope.is_running)
                self.scope.store(name, value)
            case ast.Tuple(targets) | ast.List(targets):
                items = self.t.items(value)
                if len(items) != len(targets) or any(isinstance(part, ast.Starred) for part in targets):
                    raise GraphBreak("the values do not pair up with the names")
                for part, item in zip(targets, items):
                    self.assign(part, item)
            case ast.Attribute(holder, name):
                if not isinstance(owner := self.of(holder), Guarded):
                    raise GraphBreak(f"it sets the attribute `{name}` of an array")
                self.t.name(value, ast.unparse(target))
                self.places.store(place_of_attribute(self.places, owner, name, ast.unparse(target)), value)
            case ast.Subscript(holder, key):
                self._assign_item(target, self.of(holder), self.of(key), value)

    def _assign_item(self, target: ast.Subscript, holder: Value, key: Value, value: Value) -> None:
        if isinstance(holder, Guarded) and holder.kind in (dict, list):
            self.t.name(value, ast.unparse(target))
            self.places.store(self.places.item(holder, key, ast.unparse(target)), value)
        else:
            self.perform(target, operator.setitem, holder, key, value)
            self.t.name(holder, ast.unparse(target.value))

    def _Assign(self, node: ast.Assign) -> None:
        for target in node.targets:
            self.assign(target, self.of(node.value))

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if self.scope.is_running and not self.scope.cells:  # outside a function
            raise GraphBreak("Python evaluates the annotation")
        if node.value:
            self.assign(node.target, self.of(node.value))
        elif not isinstance(node.target, ast.Name):
            raise GraphBreak("Python evaluates the target of the annotation")

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise GraphBreak("it deletes part of an object")
            self.scope.delete(target.id)

    def _Expr(self, node: ast.stmt) -> None:
        pass

    _Pass = _Global = _Nonlocal = _Expr

    def _Assert(self, node: ast.Assert) -> None:
        if __debug__ and not self.truth(self.of(node.test)):
            raise ExpectedError("the assertion fails")

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._module(alias.name)
            package, *parts = alias.name.split(".")
            bound: Value = self._module(package)
            for part in parts if alias.asname else ():  # a package may hide its module behind a function of that name
                if kind_of(bound) is not ModuleType:
                    raise GraphBreak(f"`{alias.name}` passes through something other than a module")
                bound = load_attribute(self.places, bound, part, part)
            self.scope.store(alias.asname or package, bound)

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        if node.level or node.module in (None, "__future__"):
            raise GraphBreak("Python runs this import")
        for alias in node.names:
            found = load_attribute(self.places, self._module(str(node.module)), alias.name, alias.name)
            self.scope.store(alias.asname or alias.name, found)

    def _module(self, name: str) -> Value:
        place = Place(self.t.guards.load(getattr, sys, "modules"), name, name)
        if not self.places.holds_a_value(place) or kind_of(module := self.places.load(place)) is not ModuleType:
            raise GraphBreak(f"`{name}` is not imported yet")
        return module

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        annotations = _evaluated_annotations(node)
        are_plain = all(isinstance(part, ast.Name | ast.Constant) for part in annotations)  # others could do anything
        if node.name not in self.scope.own or node.decorator_list or not are_plain:
            raise GraphBreak("Python defines the function")
        closure = self._Lambda(node)
        for annotation in annotations:  # a name may be undefined
            self.of(annotation)
        self.scope.store(node.name, closure)

    def _Return(self, node: ast.Return) -> None:
        if self.scope.is_running:
            raise ScalarBreak("it returns")
        raise Returned(self.of(node.value) if node.value else None)

    def _Break(self, node: ast.Break | ast.Continue) -> None:
        raise _Jump(node) if self.nesting.loops else ScalarBreak("it ends the iteration")

    _Continue = _Break

    def _If(self, node: ast.If) -> None:
        self.execute(node.body if self.truth(self.of(node.test)) else node.orelse)

    def _For(self, node: ast.For) -> None:
        sequence = self.of(node.iter)
        is_sized = isinstance(sequence, Guarded | range) and kind_of(sequence) in (range, list, tuple)
        if is_sized and not self.t.guards.ask(is_shorter, sequence, MOST_UNROLLED + 1):
            raise GraphBreak("the loop is too long to unroll")  # before its exact length is guarded
        items, before = self.t.items(sequence), len(self.t.builder)
        if len(items) > MOST_UNROLLED:
            raise GraphBreak("the loop is too long to unroll")
        self.nesting.loops += 1
        try:
            for item in items:
                self.t.check_items_are_current()
                self.within(self.scope).assign(node.target, item)
                try:
                    self.execute(node.body)
                except _Jump as jump:
                    if jump.leaves_loop:
                        return
                if len(self.t.builder) - before > _MOST_UNROLLED_NODES:
                    raise GraphBreak("the loop is too large to unroll")
        finally:
            self.nesting.loops -= 1
        self.execute(node.orelse)


def _evaluated_annotations(node: ast.FunctionDef) -> list[ast.expr]:
    """From 3.14, Python evaluates none when it defines a function."""
    annotations = (node.returns, *(part.annotation for part in ast.walk(node.args) if isinstance(part, ast.arg)))
    return [part for part in annotations if part and sys.version_info < (3, 14)]
