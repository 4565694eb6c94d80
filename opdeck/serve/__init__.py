"""`opdeck serve`: a model behind the OpenAI API.

`api/` has the HTTP routes, and `text/` converts between a client's text and the model's tokens. The
model runs on the main thread (`model_thread.py`), under the continuous batcher of
`opdeck.inject.batching` or under `embedder.py`, and the event loop runs on a second thread.

This is a thin layer on FastAPI, because transformers' own server has no extension point for a
loader or a batcher. That server loads the model itself in a spawned process, runs only `generate`
or its own batching there, and ignores parameters that it does not support.
"""
