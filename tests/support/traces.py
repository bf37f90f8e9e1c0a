"""Chrome traces as torch's and JAX's profilers write them, with device events that no CPU can record."""

import gzip
import itertools
import json
from pathlib import Path

HOST, MAIN = 4321, 4321
GEMM, ALL_REDUCE = "sm90_xmma_gemm_bf16", "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"
UPLOAD, DEVICE_COPY = "Memcpy HtoD (Pageable -> Device)", "Memcpy DtoD (Device -> Device)"
FETCH = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
_IN_2021 = {
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "gpu_memset": "Memset",
    "cuda_runtime": "Runtime",
    "cpu_op": "Operator",
    "user_annotation": "Operator",
}


class TraceWriter:
    """Times are microseconds. `style` is "torch", "2021" or "jax"."""

    def __init__(self, style="torch", rank=None, origin=0):
        self.style, self.rank, self.origin, self.events = style, rank, origin, []
        self._correlations, self._named = itertools.count(1), set()

    def span(self, category, name, start, end, pid=HOST, tid=MAIN, **args):
        event = {
            "ph": "X",
            "name": name,
            "pid": pid,
            "tid": tid,
            "ts": self.origin + start,
            "dur": end - start,
        }
        if self.style == "jax":
            self._name_lane(pid, tid)
        else:
            event["cat"] = _IN_2021.get(category, category) if self.style == "2021" else category
        self.events.append(event | ({"args": args} if args else {}))

    def step(self, number, start, end):
        if self.style == "jax":
            self.span("", "train", start, end, step_num=str(number))
        else:
            self.span("user_annotation", f"ProfilerStep#{number}", start, end)

    def operator(self, name, start, end, tid=MAIN):
        self.span("user_annotation" if "#" in name else "cpu_op", name, start, end, tid=tid)

    def function(self, file, line, name, start, end):
        frame = f"${file}:{line} {name}" if self.style == "jax" else f"{file}({line}): {name}"
        self.span("python_function", frame, start, end)

    def sync(self, start, end):
        self.span("cuda_runtime", "cudaStreamSynchronize", start, end)

    def work(self, name, start, end, launched=None, device=0, stream=7, tid=MAIN, **args):
        """`launched` is when the launch call returned, or None if the trace lacks it."""
        number = next(self._correlations)
        link = {"correlation_id": str(number)} if self.style == "jax" else {"correlation": number}
        category = {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}.get(name[:6], "kernel")
        self.span(category, name, start, end, pid=device, tid=stream, **link, **args)
        if launched is not None:
            self.span("cuda_runtime", "cudaLaunchKernel", launched - 1, launched, tid=tid, **link)

    def document(self):
        head = {"schemaVersion": 1, "deviceProperties": [{"id": n, "name": "NVIDIA H100"} for n in range(2)]}
        rank = {} if self.rank is None else {"distributedInfo": {"backend": "nccl", "rank": self.rank}}
        return head | {"traceEvents": self.events} | rank

    def save(self, path="trace.json", *, bare=False, indent=None):
        text = json.dumps(self.events if bare else self.document(), indent=indent).encode()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(gzip.compress(text, 1) if str(path).endswith(".gz") else text)
        return str(path)

    def _name_lane(self, pid, tid):
        if (pid, tid) not in self._named:
            self._named.add((pid, tid))
            process, thread = (
                ("/host:CPU", "python") if pid == HOST else (f"/device:GPU:{pid}", f"Stream #{tid}")
            )
            self.events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
            self.events.append(
                {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": thread}}
            )


def random_trace(generator):
    """Overlapping work on two devices, nested calls on two threads, and steps, in no order.

    Also gives the work as (device, name, start, end), the operators as (thread, name, start, end), and the
    span of the steps or None.
    """
    style = generator.choice(["torch", "2021", "jax"])
    writer = TraceWriter(style, origin=generator.choice([0, 1_700_000_000_000_000]))
    work, operators, steps = [], [], None
    names = [GEMM, "relu", ALL_REDUCE, UPLOAD, DEVICE_COPY, "Memset (Device)", "__amd_rocclr_copyBuffer"]
    for _ in range(generator.randint(1, 40)):
        start, device, name = generator.randrange(300), generator.randrange(2), generator.choice(names)
        work.append((device, name, start, start + generator.choice([0, 1, 3, 10, 60])))
        launched = generator.choice([None, start, start - generator.randrange(40)])
        writer.work(*work[-1][1:], launched, device, generator.randrange(3), generator.choice([MAIN, 9]))

    def nest(thread, start, end, depth):
        while depth and (start := start + generator.randrange(1, 20)) < end - 2:
            stop = generator.randint(start + 1, end - 1)
            operators.append((thread, f"aten::op{generator.randrange(4)}", start, stop))
            writer.operator(*operators[-1][1:], tid=thread)
            nest(thread, start, stop, depth - 1)
            start = stop

    for thread in (MAIN, 9):
        nest(thread, 0, 360, 3)
    for start in generator.sample(range(0, 340, 20), 4):
        writer.function("train.py", start, "work", start, start + generator.randrange(1, 20))
        writer.sync(start + 2, start + generator.randrange(3, 20))
    if generator.random() < 0.7:
        edges = sorted(generator.sample(range(0, 400, 25), generator.randint(2, 5)))
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            writer.step(number, start, end)
        last_work = max(end for *_, end in work)
        steps = edges[0], max(edges[-1], last_work) if style == "jax" else edges[-1]
    generator.shuffle(writer.events)
    return writer, work, operators, steps
