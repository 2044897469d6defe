"""What a step does to the whole tree, whichever transformation takes it.

`stepper` has `jk.step` and the base of this library's transformations. `composition` runs anyone
else's as one step, with what `members` hears of ours inside it. The rest checks trees, and finds
rates, norms and skips. It knows no optimizer's equations, and imports storage and what lies below.
"""
