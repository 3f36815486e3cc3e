"""Decodes copies of the main thread's Python stack, which were made while that thread ran.

Another thread gets the GIL mostly when NumPy releases it, so sampling under the GIL would charge NumPy with the Python
code before it. A copy can be made at any instant. CPython keeps its frames side by side in chunks, and never frees a
thread's first chunk. No pointer in a copy is ever followed: each is only looked up among objects known to be alive.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fuser_magic.errors import is_our_file
from fuser_magic.runtime.c_api import HEADER, address_of, word_at
from fuser_magic.runtime.thread_stacks import Stack

_WORD, _CHUNK_BYTES = 8, 1 << 14
_SLOTS, _SLOT_WORDS = 128, 1 + _CHUNK_BYTES // _WORD
_STATE_WORDS, _HEADER_WORDS = 48, 9  # how far to look in a thread's state, and in a frame


class StackLayout(NamedTuple):
    top: int  # the address of the thread's pointer to the end of its frames
    chunk: int  # the address of its first chunk
    code: int  # the places of three words in a frame
    namespace: int
    instruction: int
    header: int  # how many words a frame has besides its variables and its operands


def layout_of_this_thread() -> StackLayout | None:
    """Finds the layout by looking at this function's own frame. None if the interpreter has another kind."""
    if (greenlet := sys.modules.get("greenlet")) and greenlet.getcurrent().parent is not None:
        return None  # a greenlet's chunks are freed when it ends
    state = ctypes.PYFUNCTYPE(ctypes.c_ssize_t)(address_of("PyThreadState_Get"))()
    words = (ctypes.c_ssize_t * (_STATE_WORDS + 2)).from_address(state)
    code, frame = layout_of_this_thread.__code__, word_at(id(sys._getframe()) + HEADER + _WORD)
    for place in range(_STATE_WORDS):
        chunk, top, limit = words[place : place + 3]
        if limit - chunk == _CHUNK_BYTES and chunk < frame < top <= limit:
            break
    else:
        return None
    header = (ctypes.c_ssize_t * _HEADER_WORDS).from_address(frame)[:]
    instructions = [word for word in header if _offset_in(code, word) is not None]
    if not (instructions and id(code) in header and id(globals()) in header and word_at(chunk + _WORD) == _CHUNK_BYTES):
        return None
    while earlier := word_at(chunk):
        chunk = earlier
    if word_at(chunk + _WORD) < _CHUNK_BYTES:
        return None
    code_at, namespace_at, instruction_at = map(header.index, (id(code), id(globals()), instructions[0]))
    size = (top - frame) // _WORD - _own_words(code)
    return StackLayout(state + (place + 1) * _WORD, chunk, code_at, namespace_at, instruction_at, size)


class StackSnapshots:
    """The ring that `periodic_copy` fills. Each slot has the end of the frames, and then the chunk."""

    def __init__(self, layout: StackLayout) -> None:
        self._layout = layout
        self.period, self.count = ctypes.c_int64(), ctypes.c_int64()
        self._ring = (ctypes.c_ssize_t * (_SLOTS * _SLOT_WORDS))()
        addresses = map(ctypes.addressof, (self.period, self.count, self._ring))
        self.arguments = *addresses, _SLOTS, layout.top, layout.chunk, _CHUNK_BYTES
        self._codes: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()
        self._files: dict[int, str] = {}  # of the namespaces that have been searched

    def learn(self, codes: Iterable[CodeType]) -> None:
        """Frames of this code can then be decoded, for as long as it lives."""
        for code in codes:
            if id(code) not in self._codes:
                self._codes[id(code)] = code
                if not is_our_file(
                    code.co_filename
                ):  # new code in a notebook, which has no file, may mean new functions
                    self._files = {key: file for key, file in self._files.items() if file}
                self.learn(_of_type(CodeType, code.co_consts))

    def since(self, number: int) -> range:
        """The numbers of the copies from that one on which the ring still holds."""
        count = self.count.value
        return range(max(number, count - _SLOTS + 2), count)

    def stack_from(self, root: CodeType, number: int) -> tuple[Stack, str | None]:
        """The frames of one copy, from that of `root` inwards. They are empty if the copy does not hold them all.

        If they end at a frame whose code is unknown, the second result is the file of its module, or "".
        """
        layout, stack, slot = self._layout, Stack(), number % _SLOTS * _SLOT_WORDS
        self.learn([root])
        end = (self._ring[slot] - layout.chunk) // _WORD
        words = self._ring[slot + 1 : slot + 1 + end] if 0 < end < _SLOT_WORDS else []
        places = itertools.compress(itertools.count(-layout.code), map(id(root).__eq__, words))
        start = next((start for start in places if self._frame_at(words, start)), len(words))
        while start + layout.header <= len(words):
            if (code_id := words[start + layout.code]) not in self._codes:
                file = self._search(words[start + layout.namespace])
                if code_id not in self._codes:
                    return stack[::-1], file
            if not (frame := self._frame_at(words, start)):
                break  # it has yet to start
            stack.append(frame)
            start += layout.header + _own_words(frame[0])
        return stack[::-1], None

    def _frame_at(self, words: list[int], start: int) -> tuple[CodeType, int] | None:
        layout = self._layout
        code = self._codes.get(words[start + layout.code]) if 0 <= start <= len(words) - layout.header else None
        offset = _offset_in(code, words[start + layout.instruction]) if code else None
        return (code, offset) if code and offset is not None else None

    def _search(self, namespace_id: int) -> str:
        """Learns the functions and methods of the frame's module, and returns its file."""
        if (file := self._files.get(namespace_id)) is None:
            namespaces = list(map(vars, _of_type(ModuleType, sys.modules.values())))
            found = itertools.compress(namespaces, map(namespace_id.__eq__, map(id, namespaces)))
            namespace: Mapping[str, Any] = next(found, {})
            file = name if type(name := namespace.get("__file__")) is str else ""
            if not is_our_file(file):  # the compiler's many functions call none of the user's
                for holder in namespace, *map(vars, _of_type(type, namespace.values())):
                    self.learn(function.__code__ for function in _of_type(FunctionType, holder.values()))
            self._files[namespace_id] = file
        return file


def _of_type(kind: type, values: Iterable[Any]) -> Iterator[Any]:
    """In one C call, so that no other thread changes the values meanwhile, and no array among them is held."""
    return iter(list(itertools.compress(values, map(partial(operator.is_, kind), map(type, values)))))


def _offset_in(code: CodeType, address: int) -> int | None:
    offset = address - id(code) - CodeType.__basicsize__
    return offset if 0 <= offset < len(code.co_code) else None


def _own_words(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars) + code.co_stacksize
