"""transformers' `generate` on graphs, entered through its `custom_generate` extension point.

`generate.Generate` is the method that injection sets on a model. It lets transformers prepare the
call, and then picks a loop. `loop` is opdeck's own, for greedy decoding and sampling. `beams` and
`assisted` run transformers' loops on a proxy for the model, since those loops differ between
releases and cost little.

All three get their logits from `inject.decode.stepping.Stepper`. `steps` and `requests` implement
what that needs from transformers, and `kv_cache` holds the tokens meanwhile.
"""
