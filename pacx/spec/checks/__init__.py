"""The errors that bad input gets, all raised on the host before a kernel starts.

`values` checks one plain argument, `arguments` a call's options together, and `arrays` the
shapes and dtypes.
"""
