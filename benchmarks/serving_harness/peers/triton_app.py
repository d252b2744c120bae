"""Plain Triton with its Python backend, using the server binary inside nvidia-pytriton.

That wheel has no ONNX Runtime, TensorRT or DALI backend. Run as a script, this file writes
a model repository and becomes `tritonserver`; Triton then imports it as each model.py.
"""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import common
import numpy as np


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        self.session = common.session("segmenter" if self.name == "segment" else "detector")

    def execute(self, requests):
        import triton_python_backend_utils as pb

        responses = []
        for request in requests:
            x = pb.get_input_tensor_by_name(request, "images").as_numpy()
            if self.name == "tensor":
                y = common.run(self.session, x)
            else:
                image = common.open_image(x.tobytes())
                if self.name == "detect":
                    data = json.dumps(common.detect(self.session, image)).encode()
                else:
                    data = common.to_png(common.segment(self.session, image))
                y = np.frombuffer(data, np.uint8)
            responses.append(pb.InferenceResponse([pb.Tensor("output0", y)]))
        return responses


CONFIG = """backend: "python"
max_batch_size: 0
input [{{ name: "images", data_type: {0}, dims: {1} }}]
output [{{ name: "output0", data_type: {0}, dims: {2} }}]
instance_group [{{ count: {count}, kind: KIND_CPU }}]
"""

if __name__ == "__main__":
    packages = Path(sysconfig.get_path("purelib"))
    dist, repo, backends = packages / "pytriton" / "tritonserver", Path("triton_repository"), Path("backends")
    encoded = "TYPE_UINT8", [-1], [-1]
    for name, spec in {
        "detect": encoded,
        "segment": encoded,
        "tensor": ("TYPE_FP32", [1, 3, 640, 640], [1, 84, 8400]),
    }.items():
        (repo / name / "1").mkdir(parents=True, exist_ok=True)
        (repo / name / "config.pbtxt").write_text(
            CONFIG.format(*spec, count=os.environ.get("BENCH_WORKERS", "1"))
        )
        shutil.copy(__file__, repo / name / "1" / "model.py")
        shutil.copy(common.__file__, repo / name / "1")
    shutil.copytree(dist / "backends", backends, dirs_exist_ok=True)
    shutil.copy(
        dist / "python_backend_stubs" / "{}.{}".format(*sys.version_info) / "triton_python_backend_stub",
        backends / "python",
    )
    libraries = [sysconfig.get_config_var("LIBDIR"), *map(str, packages.glob("*pytriton*.libs"))]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
    program = str(dist / "bin" / "tritonserver")
    os.execv(
        program,
        [
            program,
            f"--model-repository={repo.resolve()}",
            f"--backend-directory={backends.resolve()}",
            "--http-address=127.0.0.1",
            f"--http-port={common.PORT}",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={os.environ['BENCH_PORT3']}",
            "--metrics-address=127.0.0.1",
            f"--metrics-port={os.environ['BENCH_PORT2']}",
            "--model-control-mode=explicit",
            "--load-model=*",
        ],
    )
