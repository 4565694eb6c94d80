"""Notices when the Python code that a fast path skips would no longer do the same.

A graph or a fused kernel replaces Python code. That is invisible only while the code, and all that
it reads, stays as it was, and only if the code has no side effects. Three classes see to that:

1. `trace.Trace` records which functions a pass runs, and the classes of their arguments. It uses
   `sys.settrace` since, unlike a profiler's hook, that can be handed back to a debugger or to
   coverage afterwards. It does not enter kernels.
2. `dependencies.Dependencies` follows the names in that code, from its globals and from the model,
   to every value that it could read.
3. `guard.Guard` keeps those values, and `Guard.holds` says whether they are unchanged. It compares
   identities first and values second, so a model that returns to an earlier state finds its graphs
   again.

`check.GuardedCheck` combines them for a fused kernel: it compares the kernel with a model's code
once, and the result stands while the guard holds. A decoding step uses `graphs.cache.GraphCache`
instead, and traces a real step, since a trial could not be stopped on one rank alone. A guard that
is checked during another trace joins that trace, so a graph also guards the code that its fused
layers replace.

Code is of two kinds:

- *Library code* is that of torch, opdeck and the packages that an integration has passed to
  `trace.trust`. It is taken to have no side effects, so what it reads only has to be watched.
- *User code* is everything else: a subclass, a patch, an adapter, a model's remote code. It may
  count, log or read a clock. So it is *unsupported*, and the fast path falls back, unless it is
  shown to do nothing but compute. For that, `bytecode` reads the lines that ran, and `harmless`
  says which values they may use. Only decoding steps get this analysis. A `GuardedCheck` admits at
  most functions without a branch (`straight_line`).
"""
