"""Benchmarks Draftsmith against its peers and against the limits of the machine.

Run one as `python -m bench.step`, with the same overrides as the commands. docs/results.md names those whose figures it
gives. These are the others:

- `paths`: decoding on both paths, beside transformers.
- `step`, `rounds`: a pass of the target by its width, and a round's overhead.
- `memory`, `long`, `turns`: memory and time with a large vocabulary, long documents and many turns.
- `window`: a window's effect on long contexts.
- `ranks`: starting and restarting several ranks on a large corpus.
- `forecast`, `selection`, `coverage`: the errors of the plan, of the selection and of the interval.
- `formats`: a draft in an engine, for several formats of its target.
- `headline`, `lm_shapes`: an `lm` draft against its sibling, and against smaller versions.
- `gpu_proof`: the product on one GPU with no network, in named parts of a few minutes. It compares the ways to attend,
  to compile and to cache.
"""
