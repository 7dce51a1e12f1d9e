"""Random handlers, run through parks and crashes, and judged by what they see.

A seed makes one of the `programs`, as Python source. A `trial` runs it on the simulation's virtual
loop and store, or now and then on a real loop. The program shows each value that it gets to the
`witness`, which holds the rules and knows only the public API. `shrinking` cuts a failing program
down to the statements that matter.
"""
