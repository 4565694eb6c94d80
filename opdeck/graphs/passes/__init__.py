"""Rewrites a captured graph so that it replays faster. No pass changes any bit of a result.

That matters since a quantized layer magnifies the least difference. A kernel that is only close to
the stock code goes in at injection instead, where eager steps get it too. Attention that a model
writes out as products and a softmax stays as it is, since no kernel could give its bits.

A pass matches operators, so it does not matter what a model's classes are called. It leaves a
pattern alone if anything else reads, writes or holds one of its parts.

`values` and `dataflow` are the representation, and `pipeline` lists the passes in their order. For
a CPU graph, `buffer_planning` then assigns memory and folds constants, and `lowering` replaces
torch's smallest operators.
"""
