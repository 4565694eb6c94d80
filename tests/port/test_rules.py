"""Each kind of use: what it becomes, or why it is left."""

import textwrap

import pytest
import torch

from opdeck.accelerator import Accelerator
from opdeck.port import rules
from opdeck.port.rewriting import port

IMPORTS = "import torch\nimport torch.distributed as dist\n"


def fix(code):
    """The code after --fix, with ACC for `get_accelerator()`, and what is left."""
    before = (IMPORTS + textwrap.dedent(code).strip("\n") + "\n").encode()
    ported = port(before, fix=True)
    again = port(ported.data, fix=True)
    assert (again.data, again.findings, again.fixed) == (ported.data, ported.findings, 0)
    text = ported.data.decode().removeprefix(IMPORTS)
    text = text.replace("from opdeck import get_accelerator\n", "")
    return text.replace("get_accelerator()", "ACC").rstrip("\n"), ported.findings


DDP = "torch.nn.parallel.DistributedDataParallel"
NOT_CPU = 'ACC.device_type != "cpu"'
REWRITTEN = {
    # Tensors
    "x.cuda()": "x.to(ACC.device())",
    "x.cuda(i)": "x.to(ACC.device(i))",
    "x.cuda(i, True)": "x.to(ACC.device(i), non_blocking=True)",
    "x.cuda(non_blocking=True)": "x.to(ACC.device(), non_blocking=True)",
    "x.cuda(non_blocking=b, device=i)": "x.to(non_blocking=b, device=ACC.device(i))",
    "f(x.cuda(), y).cuda()": "f(x.to(ACC.device()), y).to(ACC.device())",
    "x.to(0), x.to(args.local_rank)": "x.to(ACC.device(0)), x.to(ACC.device(args.local_rank))",
    "torch.ones(1, device=rank)": "torch.ones(1, device=ACC.device(rank))",
    "torch.device(local_rank)": "torch.device(ACC.device(local_rank))",
    "device_id = rank % 8\nx.to(device_id)": "device_id = rank % 8\nx.to(ACC.device(device_id))",
    "self.gpu = int(i)\nx.to(self.gpu)": "self.gpu = int(i)\nx.to(ACC.device(self.gpu))",
    'f(device_map={"": 0})': 'f(device_map={"": ACC.device_name(0)})',
    "storage.cuda(0)": "storage.to(device=ACC.device(0))",
    "(a + b).pin_memory()": "ACC.pin_memory((a + b))",
    "x.record_stream(s)": "ACC.record_stream(x, s)",
    "torch.ones(3, pin_memory=True)": "ACC.pin_memory(torch.ones(3))",
    "x.new_empty(3, pin_memory=True, dtype=t)": (
        "ACC.pin_memory(x.new_empty(3, dtype=t), make_copy=False)"
    ),
    "torch.ones(3, pin_memory=True, requires_grad=True)": (
        'torch.ones(3, pin_memory=ACC.supports("pinned_memory"), requires_grad=True)'
    ),
    "Loader(d, pin_memory=True)": 'Loader(d, pin_memory=ACC.supports("pinned_memory"))',
    "Loader(d, pin_memory=torch.cuda.is_available())": (
        'Loader(d, pin_memory=ACC.supports("pinned_memory"))'
    ),
    # Device strings
    'x.to("cuda")': "x.to(ACC.device_name())",
    "f(device='cuda:1')": "f(device=ACC.device_name(1))",
    'device = f"cuda:{i + 1}"': "device = ACC.device_name(i + 1)",
    'self.device = "cuda:%d" % i': "self.device = ACC.device_name(i)",
    'DEVICE = "cuda:" + str(i)': "DEVICE = ACC.device_name(i)",
    'dev, n = "cuda:{}".format(i), 1': "dev, n = ACC.device_name(i), 1",
    'torch.device("cuda"), torch.device("cuda", i)': "ACC.device(), ACC.device(i)",
    'torch.device(f"cuda:{i}")': "ACC.device(i)",
    'torch.load(p, "cuda")': "torch.load(p, ACC.device_name())",
    'c = {"device": "cuda"}': 'c = {"device": ACC.device_name()}',
    'f(device_map={"": "cuda:0"})': 'f(device_map={"": ACC.device_name(0)})',
    'device = env.get("D", "cuda")': 'device = env.get("D", ACC.device_name())',
    'def f(device: str = "cuda"): ...': "def f(device: str = ACC.device_name()): ...",
    'def get_device(): return"cuda"': "def get_device(): return(ACC.device_name())",
    'where = "cuda"\nx.to(where)': "where = ACC.device_name()\nx.to(where)",
    'p.add_argument("-d", "--device", default="cuda", help="cuda")': (
        'p.add_argument("-d", "--device", default=ACC.device_name(), help="cuda")'
    ),
    "print(f\"{x.to('cuda')}\")": 'print(f"{x.to(ACC.device_name())}")',
    # torch.cuda
    "with torch.cuda.device(1): pass": "with ACC.use_device(1): pass",
    "torch.cuda.synchronize(device=d)": "ACC.synchronize(device=d)",
    "torch.cuda.random.initial_seed()": "ACC.initial_seed()",
    "f(fp16=not torch.cuda.is_bf16_supported())": (
        "f(fp16=not ACC.is_bf16_supported(including_emulation=True))"
    ),
    "from torch.profiler import ProfilerActivity as A\nf(activities=[A.CPU, A.CUDA])": (
        "from torch.profiler import ProfilerActivity as A\n"
        "f(activities=torch.profiler.supported_activities())"
    ),
    "isinstance(s, torch.cuda.Stream)": "isinstance(s, ACC.Stream)",
    "torch.cuda.FloatTensor([1])": "ACC.FloatTensor([1])",
    "x.to(torch.cuda.current_device())": "x.to(ACC.current_device_name())",
    "d = torch.cuda.current_device()\ntorch.ones(1, device=d)": (
        "d = ACC.current_device_name()\ntorch.ones(1, device=d)"
    ),
    "seed = 1 + torch.cuda.current_device()": "seed = 1 + ACC.current_device()",
    "i = rank % torch.cuda.device_count()": "i = rank % ACC.device_count()",
    "try: f()\nexcept torch.cuda.OutOfMemoryError: g()": (
        "try: f()\nexcept torch.OutOfMemoryError: g()"
    ),
    'torch.cuda.nvtx.range_push("a")': 'ACC.range_push("a")',
    '@torch.cuda.nvtx.range("a")\ndef f(): ...': '@ACC.profiler_range("a")\ndef f(): ...',
    "g = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(g, pool=p): f()": (
        "g = ACC.create_graph()\nwith ACC.capture_to_graph(g, pool=p): f()"
    ),
    # Mixed precision
    "torch.cuda.amp.autocast()": "torch.autocast(ACC.device_type, dtype=torch.float16)",
    "torch.cuda.amp.autocast(on, t)": "torch.autocast(ACC.device_type, enabled=on, dtype=t)",
    "torch.cuda.amp.autocast(enabled=False)": "torch.autocast(ACC.device_type, enabled=False)",
    'torch.autocast("cuda")': "torch.autocast(ACC.device_type)",
    'torch.amp.autocast(device_type="cuda")': "torch.amp.autocast(device_type=ACC.device_type)",
    "torch.cuda.amp.GradScaler(8.0)": "torch.amp.GradScaler(ACC.device_type, 8.0)",
    'torch.amp.GradScaler("cuda")': "torch.amp.GradScaler(ACC.device_type)",
    "torch.amp.GradScaler(enabled=on)": "torch.amp.GradScaler(ACC.device_type, enabled=on)",
    "s: torch.cuda.amp.GradScaler": "s: torch.amp.GradScaler",
    "@torch.cuda.amp.custom_bwd\ndef f(): ...": (
        "@torch.amp.custom_bwd(device_type=ACC.device_type)\ndef f(): ..."
    ),
    "torch.random.fork_rng([i], enabled=on)": (
        f"torch.random.fork_rng(devices=[i] if {NOT_CPU} else [], enabled=on, "
        "device_type=ACC.device_type)"
    ),
    'torch.random.fork_rng(device_type="cuda")': (
        f"torch.random.fork_rng(device_type=ACC.device_type, devices=None if {NOT_CPU} else [])"
    ),
    "torch.random.fork_rng(devices=[torch.cuda.current_device()])": (
        f"torch.random.fork_rng(devices=[ACC.current_device()] if {NOT_CPU} else [], "
        "device_type=ACC.device_type)"
    ),
    # Ranks
    'dist.init_process_group("nccl")': "dist.init_process_group(ACC.communication_backend_name())",
    "backend = dist.Backend.NCCL": "backend = ACC.communication_backend_name()",
    'b = "nccl" if torch.cuda.is_available() else "gloo"': "b = ACC.communication_backend_name()",
    f"{DDP}(m, device_ids=[i])": f'{DDP}(m, device_ids=[i] if ACC.device_type != "cpu" else None)',
    "dist.init_process_group(device_id=d)": (
        'dist.init_process_group(device_id=d if ACC.communication_backend_name() != "gloo" '
        "else None)"
    ),
    # Tests for CUDA
    'd = "cuda" if torch.cuda.is_available() else "cpu"': "d = ACC.device_name()",
    'torch.device("cuda:0") if torch.cuda.is_available() else torch.device("cpu")': "ACC.device(0)",
    "if torch.cuda.is_available(): m.cuda()": "if ACC.is_available(): m.to(ACC.device())",
    'if "cuda" in device: torch.cuda.synchronize()': (
        "if ACC.device_type in device: ACC.synchronize()"
    ),
    'if device.startswith("cuda"): e.record()': "if device.startswith(ACC.device_type): e.record()",
    'if x.device.type != "cuda": x = x.cuda()': (
        "if x.device.type != ACC.device_type: x = x.to(ACC.device())"
    ),
    "if x.is_cuda: x = x.cpu()": "if ACC.on_accelerator(x): x = x.cpu()",
    "assert all(p.is_cuda for p in ps)": "assert all(ACC.on_accelerator(p) for p in ps)",
    "def f():\n  assert torch.cuda.is_available()\n  m.cuda()": (
        "def f():\n  assert ACC.is_available()\n  m.to(ACC.device())"
    ),
    "assert x.is_cuda\nmodel(x)": "assert ACC.on_accelerator(x)\nmodel(x)",
    "if not torch.cuda.is_available(): raise E\nf()": "if not ACC.is_available(): raise E\nf()",
    "gpu = torch.cuda.is_available()\nif gpu and on: torch.cuda.manual_seed(1)": (
        "gpu = ACC.is_available()\nif gpu and on: ACC.manual_seed(1)"
    ),
    "if torch.cuda.is_available(): print(torch.cuda.max_memory_allocated())": (
        'if ACC.supports("peak_memory"): print(ACC.max_memory_allocated())'
    ),
    'f"{torch.cuda.memory_allocated() if torch.cuda.is_available() else 0}"': (
        "f\"{ACC.memory_allocated() if ACC.supports('memory_stats') else 0}\""
    ),
    'd = ("cuda"  # why\n  if torch.cuda.is_available() else "cpu")': (
        'd = (ACC.device_name()  # why\n  if ACC.is_available() else "cpu")'
    ),
    'if on and device == "cuda": torch.cuda.empty_cache()': (
        'if on and device == ACC.device_type and ACC.supports("empty_cache"): ACC.empty_cache()'
    ),
    'dev = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() '
    'else "cpu"': (
        'dev = ACC.device_name() if ACC.is_available() else "mps" '
        'if torch.backends.mps.is_available() else "cpu"'
    ),
    "y = x.cpu().numpy() if x.is_cuda else x.numpy()": (
        "y = x.cpu().numpy() if ACC.on_accelerator(x) else x.numpy()"
    ),
    f"if torch.cuda.is_available(): m = {DDP}(m)": f"if ACC.is_available(): m = {DDP}(m)",
    "o = p.parse_args()\no.cuda = torch.cuda.is_available()\nif o.cuda: m.cuda()": (
        "o = p.parse_args()\no.cuda = ACC.is_available()\nif o.cuda: m.to(ACC.device())"
    ),
    # What suits any accelerator stays off on a CPU
    "t = torch.float16 if torch.cuda.is_available() else torch.float32": (
        f"t = torch.float16 if {NOT_CPU} else torch.float32"
    ),
    'c = torch.autocast("cuda") if device == "cuda" else None': (
        f"c = torch.autocast(ACC.device_type) if device == ACC.device_type and {NOT_CPU} else None"
    ),
    "torch.cuda.amp.GradScaler(enabled=torch.cuda.is_available())": (
        f"torch.amp.GradScaler(ACC.device_type, enabled={NOT_CPU})"
    ),
    'if not torch.cuda.is_available(): print("slow")': 'if ACC.device_type == "cpu": print("slow")',
    "gpu = torch.cuda.is_available()\nprint(gpu)\nif gpu: x.cpu()": (
        f"gpu = {NOT_CPU}\nprint(gpu)\nif gpu: x.cpu()"
    ),
    "if torch.cuda.is_available(): s, t = torch.cuda.Stream(), torch.half\n"
    "if torch.cuda.is_available(): s.synchronize()": (
        f"if {NOT_CPU}: s, t = ACC.Stream(), torch.half\nif {NOT_CPU}: s.synchronize()"
    ),
    # What did no harm without CUDA does none on a device that lacks the capability
    "# why\ntorch.cuda.empty_cache()  # now": (
        '# why\nif ACC.supports("empty_cache"):\n    ACC.empty_cache()  # now'
    ),
    "if on or torch.cuda.is_available(): torch.cuda.empty_cache()": (
        'if on or ACC.is_available(): ACC.empty_cache() if ACC.supports("empty_cache") else None'
    ),
    "gb = torch.cuda.max_memory_allocated() / 1e9": (
        'gb = (ACC.max_memory_allocated() if ACC.supports("peak_memory") else 0) / 1e9'
    ),
    "if torch.cuda.is_available():\n  start.record()\n  torch.cuda.reset_peak_memory_stats()": (
        'if ACC.is_available():\n  start.record()\n  if ACC.supports("peak_memory"):\n'
        "    ACC.reset_peak_memory_stats()"
    ),
}


@pytest.mark.parametrize("code", REWRITTEN)
def test_a_safe_use_is_rewritten(code):
    assert fix(code) == (REWRITTEN[code], [])


LEFT = {
    # A test for CUDA must not become true on a CPU, and then run what needs CUDA.
    "if torch.cuda.is_available(): kernel(x.cuda())": "may need CUDA",
    "y = kernel(x) if x.is_cuda else fallback(x)": "may need CUDA",
    "def f(x):\n  if not x.is_cuda: return x\n  return kernel[grid](x)": "may need CUDA",
    "if x.is_cuda and kernel(x): x.cpu()": "may need CUDA",
    "assert x.is_cuda\nextension.forward(x)": "may need CUDA",
    "import triton\nassert torch.cuda.is_available()": "may need CUDA",
    "assert torch.cuda.is_available()\ntorch.cuda.ipc_collect()": "may need CUDA",
    'def check(x):\n  if x.device.type != "cuda": raise E': "may need CUDA",
    "for i in range(torch.cuda.device_count()): build_for(i)": "may need CUDA",
    'a = "flash" if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else "sdpa"': (
        "may need CUDA"
    ),
    "def check():\n  assert torch.cuda.is_available()\n  if x.is_cuda: f(x.cuda())": "after it",
    "if torch.cuda.is_available() or has_xpu: t = torch.half": "may need CUDA",
    "if x.is_cuda: raise E": "may need CUDA",
    "assert not x.is_cuda": "passes the result",
    "if torch.cuda.device_count() > 1: m = torch.nn.DataParallel(m)": "may need CUDA",
    "n = torch.cuda.device_count()\nif n: kernel()": "may need CUDA",
    'if device == "cuda": m = m.to(torch.float16)': "may need CUDA",
    "t = torch.half if torch.cuda.is_available() else a if mps else b": "may need CUDA",
    'if not torch.cuda.is_available():\n  print("slow")\n  use_kernel = False': "may need CUDA",
    'if torch.cuda.is_available(): options.update({"attention": "flash"})': "may need CUDA",
    f'if torch.cuda.is_available(): m = {DDP}(m)\nelse: print("slow")': "may need CUDA",
    "from a import run\no = p.parse_args()\no.cuda = torch.cuda.is_available()\n"
    "if o.cuda: m.cuda()\nrun(o)": "what line 5 stores",
    # Nor may half precision lose its scaler.
    "torch.cuda.amp.autocast()\ngpu = torch.cuda.is_available()\nf(gpu)\n"
    "torch.cuda.amp.GradScaler(enabled=gpu)": "as a whole: start on line 4",
    'torch.autocast("cuda")\nif x.is_cuda: scaler.scale(loss).backward()': "as a whole",
    'torch.autocast("cuda")\ntorch.amp.GradScaler("cuda")  # opdeck: ignore': "as a whole",
    'if torch.cuda.is_available(): device = "cuda"\nelse: device, n = "cpu", 1': "may need CUDA",
    'gpu = torch.cuda.is_available()\nif gpu: f()\nx.to("cuda" if gpu else "cpu")': "may need CUDA",
    "def has_gpu(): return torch.cuda.is_available()": "passes the result",
    "HAS_GPU = torch.cuda.is_available()": "other files may read",
    'if backend == "nccl": x = x.cuda()': "may need NCCL",
    'if mode == "cuda": x = x.cuda()': "may not be a device",
    # Nor may a model stay behind while its inputs move.
    "if torch.cuda.is_available(): x = x.cuda()\nif torch.cuda.is_available(): f(m.cuda())": (
        "where tensors live"
    ),
    "if torch.cuda.is_available(): s.synchronize()\nif torch.cuda.is_available(): s = f()": (
        "`s` is set under the check on line 4"
    ),
    "args.gpu = torch.cuda.is_available()\nif args.gpu: m.cuda()": "other files may read",
    "try: torch.ones(1).cuda()\nexcept Exception: has_gpu = False": "find out whether",
    # Strings that may be something else
    'kernels = {"cuda": f}': "a key or a label",
    'NCCL_BACKEND = "nccl"': "a key or a label",
    'CUDA_DEVICE = "cuda"\nif t == CUDA_DEVICE: kernel()': "a key or a label",
    'kernels["cuda"]': "a key or a label",
    'device in ("cuda", "xpu")': "a key or a label",
    'p.add_argument("--device", default="cuda", choices=["cpu", "cuda"])': "a key or a label",
    'device: Literal["cuda", "cpu"] = "cuda"': "a key or a label",
    'match device:\n  case "cuda": f()': "a key or a label",
    'register(f, device_type="cuda")': "written for",
    'class Backend:\n  device_type = "cuda"': "written for",
    'os.environ["CUDA_VISIBLE_DEVICES"] = "0"': "equivalent",
    'dist.init_process_group("cpu:gloo,cuda:nccl")': "equivalent",
    # Calls that may do something else
    'class B:\n  def cuda(self): self.x = self.x.to("cuda")\nB().cuda()': "callers must change",
    "class B:\n  def pin_memory(self): ...\nb.pin_memory()": "of its own",
    "self.is_cuda = True\nif self.is_cuda: x.synchronize()": "of its own",
    "torch.nn.Module.cuda(self)": "on a class",
    'rank = "cpu"\nx.to(rank)': "a device's name",
    "torch.ones(1, device=args.gpu)": "may not be an index",
    "x.to(self.gpu_id)": "may not be an index",
    "quantizer.cuda(q, meta=meta, device=d)": "other arguments",
    'if is_torch_cuda_available(): device = "cuda"': "a helper's CUDA check",
    "x.cuda(*where)": "unpacked or unknown",
    "torch.cuda.amp.autocast(**options)": "unpacked or unknown",
    'torch.cuda.graph(g, capture_error_mode="relaxed")': "may not take",
    "self.device = torch.cuda.current_device()": "current_device_name()",
    "on_gpu = torch.cuda.device(1)": "one `with`",
    "x.type(torch.cuda.FloatTensor)": "not called",
    "torch.cuda.synchronize = f": "not called",
    "class S(torch.cuda.amp.GradScaler): ...": "not called",
    "def f(s: torch.cuda.Stream): ...": "derives",
    "torch.nn.DataParallel(m)": "CUDA's devices only",
    "g.capture_begin()": "only CUDA's objects",
    "torch.backends.cuda.sdp_kernel(enable_math=False)": "equivalent",
    "from flash_attn import flash_attn_func": "needs CUDA",
    "from torch.cuda.amp import *": "cannot be followed",
    "@torch.jit.script\ndef f(x): return x.cuda()": "TorchScript",
    "def f(x): return x.cuda()\ntorch.jit.script(f)": "TorchScript",
    'print(f"{torch.cuda.memory_allocated()=}")': "prints this code",
    "(x  # why\n  .pin_memory())": "comment",
    "torch.optim.AdamW(p, capturable=True)": "on a CPU",
}


@pytest.mark.parametrize("code", LEFT)
def test_an_unsafe_use_is_listed_and_left(code):
    after, findings = fix(code)
    assert after == code
    assert LEFT[code] in findings[0].reason
    assert all(finding.reason and finding.replacement for finding in findings)


@pytest.mark.parametrize(
    "code",
    [
        '"""Call x.cuda() or torch.cuda.synchronize()."""\n"cuda"',
        "x = 1  # torch.cuda.synchronize(), device='cuda'",
        'print("cuda"), log.info(f"cuda:{i}")\nraise E("cuda")',
        'text = "runs on cuda, with x.cuda() and nccl"',
        'b"cuda", "barracuda", args.cuda, f(cuda=1), x.is_cuda_graph',
        'print("CUDA:", torch.cuda.is_available()), log.info(f"{torch.cuda.is_available()}")',
        "isinstance(m, torch.nn.DataParallel)",
        "import tvm\ntvm.cuda(0)",
        "def f(torch): torch.cuda.synchronize()",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.random.fork_rng(), torch.random.fork_rng([]), torch.random.fork_rng(devices=[])",
        "torch.random.fork_rng([x.device], device_type=x.device.type)",
        "torch.optim.AdamW(p, capturable=True, fused=True)",
        "torch.optim.AdamW(p, fused=True), Loader(d, pin_memory=False)",
        f"{DDP}(m, device_ids=None), f(device_ids=[0]), f(device=0), x.to(dtype)",
        f"ids = None\nif gpu: ids = [0]\n{DDP}(m, device_ids=ids)",
        "x.cuda(), torch.cuda.ipc_collect()  # opdeck: ignore",
        "x.cuda()  #ignore-cuda",
        "from a import get_accelerator\nacc = get_accelerator( )\n"
        'if acc.device_type == "cuda": torch.cuda.ipc_collect(), x.cuda()',
        "x.cuda()  # noqa: E501  # opdeck: ignore (it is a benchmark)",
        "f(x.cuda(),\n  y.cuda())  # opdeck: ignore",
        "if x.is_cuda:  # opdeck: ignore\n  kernel(x.cuda(), torch.cuda.current_stream())",
    ],
)
def test_what_is_no_use_or_is_marked_is_left_in_silence(code):
    assert fix(code) == (code, [])


def test_the_marker_covers_no_other_line_and_counts_only_in_a_comment():
    after, _ = fix('f(x.cuda(),  # opdeck: ignore\n  y.cuda(), "# opdeck: ignore")')
    assert after == 'f(x.cuda(),  # opdeck: ignore\n  y.to(ACC.device()), "# opdeck: ignore")'


def test_what_torch_makes_is_moved_beside_a_class_with_its_own_cuda():
    after, _ = fix("class B:\n  def cuda(self): ...\nx = torch.ones(1)\nx.cuda(), b.cuda()")
    assert after.endswith("x.to(ACC.device()), b.cuda()")


def test_comments_and_layout_inside_a_use_stay():
    code = """
        y = (  # moved
            x  # the batch
            .cuda(
                0,  # first
                non_blocking = True ,
            )
        )
    """
    expected = (
        textwrap.dedent(code).strip().replace(".cuda(", ".to(").replace("0,", "ACC.device(0),")
    )
    assert fix(code) == (expected, [])


def test_a_finding_has_the_line_of_the_method_and_its_replacement():
    [finding] = port(b"y = (x\n  .float()\n  .cuda(1))\n", fix=False).findings
    assert (finding.line, finding.column, finding.reason) == (3, 4, "")
    assert finding.replacement.endswith(".to(get_accelerator().device(1)))")


def test_the_table_names_real_things():
    for name, member in rules.MEMBERS.items():
        holder = torch.cuda.nvtx if name.startswith("nvtx.") else torch.cuda
        assert hasattr(holder, name.removeprefix("nvtx.")) or "cached" in name
        assert hasattr(Accelerator, member.name)
    shared = {name for name in dir(Accelerator) if name[0] != "_" and hasattr(torch.cuda, name)}
    assert shared - set(rules.MEMBERS) == {"random"}  # a module there, and a method here
