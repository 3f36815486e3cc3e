"""The second front end, which compiles a whole `for` or `while` statement to one native function.

It types the loop by abstract interpretation, and emits LLVM IR as it goes. Wherever Python would raise, warn or do
something that is not compiled, the function *deoptimises*: it undoes the current statement and lets Python take it.
"""
