"""Turns a traced program into operations on memory, and deals those into stages. A back end prints the result.

`lowering` applies the `rules` to torch's operators, through the back end's `Builder`. That gives `operations`, whose
`formulas` read `views`. `schedule` cuts them into blocks of rows for a few threads, and `tiles` along several axes for
a GPU's many programs.
"""
