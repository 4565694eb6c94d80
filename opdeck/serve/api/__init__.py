"""The OpenAI API over HTTP. It runs on the event loop, and never calls torch."""
