- id: opdeck-port
  name: opdeck port
  description: Lists CUDA-only code, and with --fix rewrites what is safe to.
  entry: opdeck port
  language: python
  types: [python]
  additional_dependencies: ["libcst>=1.5"]
  require_serial: true  # each process would import torch
