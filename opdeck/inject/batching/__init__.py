"""Continuous batching over a paged KV cache: requests join and leave between a model's steps.

This package schedules requests and owns the pages, and knows no model library. A library implements
the protocols of `served`, as `integrations/transformers/batching` does. Start reading at
`batcher.Batcher`, and at `requests` for what it takes and returns.

- A decoding step is one token for each row, so a hybrid model's recurrent state is a row too
  (`state_rows`). One graph serves any lengths, since the attention kernel reads them from the page
  table. Steps are traced, captured and guarded by the same code as in `generate` (`decoder`).
- A chunk of a prompt is a pass of its own, on the fused blocks, since its length is new each time
  (`passes`).
- A batch makes no attention mask. Each layer has an `AttentionSpan` instead (`paged_kv`). A layer
  with a sliding window keeps its older pages too.
- Cached prefixes are a tree of pages (`pages`, `prefixes`). A page that matches only in part is
  copied, so pages can be long enough to read at the memory's full speed.
- Each adapter in use takes its own pass and has its own prefixes. That serves any tuner that peft
  can switch, with the same bits as `generate`.
- Every rank of a tensor-parallel model runs the same scheduler, on the first rank's requests and
  tokens (`ranks`).
"""
