"""`opdeck port`: finds and rewrites CUDA-only code."""
