from opdeck.testing.fixtures import *  # noqa: F403 (only a root conftest may name a plugin)
