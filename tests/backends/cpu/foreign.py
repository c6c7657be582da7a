"""Programs for `test_targets`. Each needs a process of its own, since the target is fixed at import."""

import json
import os
import platform
import sys

import llvmlite.binding as llvm


def check_answers():
    from tests.backends.cpu import test_edges, test_narrow, test_quantized, test_sparse
    from tests.backends.cpu.support import check, noise
    from trinn.backends.cpu import CpuBackend, staging
    from trinn.graph import ops
    from trinn.graph.ir import apply
    from trinn.testing.harness import opened

    with opened(CpuBackend(threads=2)) as cpu:
        for rows in (1, 4, 13):
            check(cpu, lambda a, b: apply(ops.MatMul(), a, b), noise(rows, 37), noise(37, 75))
        test_edges.test_matmul_in_blocks_of_depth(cpu, 2 * test_edges.BLOCK_DEPTH)
        test_sparse.test_answers_are_those_of_the_dense_kernel(cpu, 0.1)
        for dtype in test_narrow.STORED:
            test_narrow.test_every_number_is_read_exactly(cpu, dtype)
            test_narrow.test_rounding_is_to_the_nearest_even(cpu, dtype)
        test_quantized.test_depthwise(cpu, 17, 3, 2, 1)
        test_quantized.test_zero_points(cpu)
        check(cpu, lambda x: apply(ops.Softmax(), x), noise(5, 23))
        check(cpu, lambda x: apply(ops.Transpose((1, 0)), x), noise(11, 19))
    print(staging.LANES, "lanes")


def print_neon_assembly():
    """Numba optimises for the host whatever it is told, so only the last step is really for ARM."""
    from numba.core.codegen import CPUCodeLibrary, JITCPUCodegen  # it must see the true machine

    CPUCodeLibrary._finalize_final_module = lambda self: setattr(self, "_finalized", True)  # emit no x86
    JITCPUCodegen.set_env = lambda *_: None
    platform.machine = lambda: "aarch64"
    from trinn.backends.cpu.compilation import compiled
    from trinn.backends.cpu.kernels import every_kernel
    from trinn.backends.cpu.native import Native

    every_kernel()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(
        features=os.environ["NUMBA_CPU_FEATURES"], opt=3
    )
    functions, listings = {kernel.function.__name__: kernel.function for kernel in Native.every}, {}
    for name in sys.argv[2:]:
        text = compiled(functions[name], name).get_llvm_str()
        assert "llvm.x86" not in text
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        listings[name] = machine.emit_assembly(module)
    print(json.dumps(listings))


if __name__ == "__main__":
    {"answers": check_answers, "neon": print_neon_assembly}[sys.argv[1]]()
