"""Aliases are followed, and the new import stands where it can do no harm."""

import pytest

from opdeck.port.rewriting import port
from opdeck.port.source import Project

NEW = "from opdeck import get_accelerator\n"
SYNC = "get_accelerator().synchronize()\n"
MOVE = "x.to(get_accelerator().device())\n"
SETTING = 'import os\nos.environ["OMP_NUM_THREADS"] = "1"\n'

CASES = {
    "module alias": (
        "import torch as th\nth.cuda.amp.GradScaler()\n",
        f"import torch as th\n{NEW}th.amp.GradScaler(get_accelerator().device_type)\n",
    ),
    "submodule alias": ("import torch.cuda as gpu\ngpu.synchronize()\n", NEW + SYNC),
    "function alias": ("from torch.cuda import synchronize as wait\nwait()\n", NEW + SYNC),
    "one of several": (
        "from torch import cuda, nn\ncuda.synchronize()\n",
        f"from torch import nn\n{NEW}{SYNC}",
    ),
    "still in use": (
        "from torch import cuda\ncuda.synchronize()\ncuda.ipc_collect()\n",
        f"from torch import cuda\n{NEW}{SYNC}cuda.ipc_collect()\n",
    ),
    "exported": (
        'from torch import cuda\n__all__ = ["x", "cuda"]\ncuda.synchronize()\n',
        f'from torch import cuda\n{NEW}__all__ = ["x", "cuda"]\n{SYNC}',
    ),
    "torch is added": (
        "import os\n\n# scaling\nfrom torch.cuda.amp import GradScaler\n\nGradScaler()\n",
        f"import os\n\n# scaling\nimport torch\n{NEW}\n"
        "torch.amp.GradScaler(get_accelerator().device_type)\n",
    ),
    "its comment": (
        "from torch import cuda  # for timing\ncuda.synchronize()\n",
        f"# for timing\n{NEW}{SYNC}",
    ),
    "shadowed in a function": (
        "from torch import cuda\ndef f(cuda): cuda.synchronize()\ncuda.synchronize()\n",
        f"{NEW}def f(cuda): cuda.synchronize()\n{SYNC}",
    ),
    "already imported": (
        "import torch\nfrom opdeck import get_accelerator as acc\ntorch.cuda.synchronize()\n",
        "import torch\nfrom opdeck import get_accelerator as acc\nacc().synchronize()\n",
    ),
    "imported in another function": (
        f"def f():\n  {NEW}def g():\n  x.cuda()\n",
        f"{NEW}def f():\n  {NEW}def g():\n  {MOVE}",
    ),
    "DeepSpeed's name": (
        "from deepspeed import get_accelerator\nx.cuda()\n",
        "from deepspeed import get_accelerator\n"
        "from opdeck import get_accelerator as get_opdeck_accelerator\n"
        "x.to(get_opdeck_accelerator().device())\n",
    ),
    "a parameter's name": (
        "def f(get_accelerator): x.cuda()\n",
        "from opdeck import get_accelerator as get_opdeck_accelerator\n"
        "def f(get_accelerator): x.to(get_opdeck_accelerator().device())\n",
    ),
    "header": (
        '#!/usr/bin/python\n"""Text."""\nfrom __future__ import annotations\nx.cuda()\n',
        f'#!/usr/bin/python\n"""Text."""\nfrom __future__ import annotations\n{NEW}{MOVE}',
    ),
    "setting before torch": (
        f"{SETTING}import torch\nimport json\nx.cuda()\n",
        f"{SETTING}import torch\nimport json\n{NEW}{MOVE}",
    ),
    "setting before a library": (
        f"def f():\n  x.cuda()\n{SETTING}import library\nx.cuda()\n",
        f"def f():\n  {NEW}  {MOVE}{SETTING}import library\n{NEW}{MOVE}",
    ),
    "torch in a function": (
        "def f():\n  import torch\n  torch.cuda.synchronize()\n",
        f"def f():\n  import torch\n  {NEW}  {SYNC}",
    ),
    "optional torch": (
        'if has_torch:\n  import torch\ndef f():\n  """Text."""\n  torch.cuda.synchronize()\n',
        f'if has_torch:\n  import torch\ndef f():\n  """Text."""\n  {NEW}  {SYNC}',
    ),
    "torch read from outside": (
        "if a:\n  import torch\ndef f():\n  torch.ones(1)\n"
        "  from torch.cuda import OutOfMemoryError as Full\n  raise Full\n",
        "if a:\n  import torch\ndef f():\n  torch.ones(1)\n  raise torch.OutOfMemoryError\n",
    ),
    "use before torch's import": ("x.cuda()\nimport torch\n", f"{NEW}{MOVE}import torch\n"),
}


@pytest.mark.parametrize("case", CASES)
def test_imports(case):
    before, after = CASES[case]
    assert port(before.encode(), fix=True).data.decode() == after


def test_a_name_with_two_meanings_is_left():
    code = b"try: from torch.cuda import synchronize\nexcept E: synchronize = f\nsynchronize()\n"
    ported = port(code, fix=True)
    assert ported.data == code
    assert "something else" in ported.findings[0].reason


def test_a_package_keeps_its_imports_and_they_are_listed():
    ported = port(
        b"from torch import cuda\ncuda.synchronize()\n", fix=True, project=Project(is_package=True)
    )
    assert ported.data.decode() == f"from torch import cuda\n{NEW}{SYNC}"
    assert [finding.replacement for finding in ported.findings] == ["delete it"]
