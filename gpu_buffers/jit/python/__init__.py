"""Prove that a call's Python can be skipped: it read only values that can be guarded, and changed none of them.

A call can get at a lasting value only through a global, a closure's variable, an import or something else that it has
got at. `watcher` follows the lines that run, `reach` follows the values from there, and `guards` keeps what they were.
Whatever `known` does not list makes the call unsafe. So does a value that `sharing` finds a simulator could change.
"""
