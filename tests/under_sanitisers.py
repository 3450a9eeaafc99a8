"""test_generated_code.py runs this with the sanitisers' library preloaded, and CC set to use them."""

import random_programs
import torch

from gpu_buffers.jit import Compiler, program
from gpu_buffers.jit.c import source
from gpu_buffers.jit.check import Changes
from gpu_buffers.jit.recorder import Recorder

lay_out = program.Program.lay_out


def apart(self):
    drawn = {op.results.buffer for op in self.draws}
    for buffer in lay_out(self)[0].keys() - drawn:
        buffer.tensor = torch.empty(buffer.nbytes, dtype=torch.uint8)
    return lay_out(self)


def run(function):
    recorder = Recorder(function, Changes())
    wanted = recorder.record()
    torch.testing.assert_close(program.Program(recorder.trace, compiler).run(), wanted, rtol=1e-3, atol=1e-3)


program.Program.lay_out = apart
source.SHARED_LOOP = 64
torch.set_num_threads(2)
compiler = Compiler(random_programs.fail)
assert sum(random_programs.compare(seed, compiler) for seed in range(10)) > 3

sizes = [(1, 7, 33), (250, 300, 17), (14, 5, 290), (64, 520, 3), (8, 64, 64), (3, 48, 80), (96, 32, 2)]
factors = [(torch.randn(m, k), torch.randn(n, k), torch.randn(k, n)) for m, k, n in sizes]
run(lambda: [((a @ b.T).tanh(), a @ c, (a.T @ (a @ c)).sum(0)) for a, b, c in factors])
table, rows = torch.randn(9000, 20), torch.tensor([8999, 0] * 20)
run(lambda: table.index_select(0, rows))
print("All agree", flush=True)

element = source.Writer.element
source.Writer.element = lambda self, view, further="": element(self, view, "1")
run(lambda: table[0] + 1)
