import gc
import os

import hypothesis
import jax
import pytest

# The tests spend their time compiling tiny programs, which these flags make five times cheaper.
# Set XLA_FLAGS, even to nothing, to test with the compiler as users have it.
QUICK_COMPILATION = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer has.
    QUICK_COMPILATION.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))
# Tracing makes many objects, and lowering records where each came from. These save a tenth.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")  # The same tolerances on any device.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module")
def x64():
    with jax.enable_x64():
        yield
