"""Keeps the imports of earlier releases working. Code in this project uses the new names."""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# "old.module" -> "new.module", or "old.module:name" -> "new.module:name". A name's entry comes first.
MOVED = {
    "engine_builder.accuracy.boxes": "quantrt.vision.tasks.detection",
    "engine_builder.accuracy.boxes:paired_iou": "quantrt.vision.results:paired_iou",
    "engine_builder.accuracy.classes": "quantrt.vision.tasks.classification",
    "engine_builder.accuracy.gate": "engine_builder.evaluate.gate",
    "engine_builder.accuracy.gate:Result": "quantrt.vision.results:Result",
    "engine_builder.accuracy.gate:describe_miss": "engine_builder.evaluate.gate:describe_failure",
    "engine_builder.accuracy.instances": "quantrt.vision.tasks.detection",
    "engine_builder.accuracy.masks": "quantrt.vision.tasks.segmentation",
    "engine_builder.accuracy.sqnr": "engine_builder.ir.sqnr",
    "engine_builder.build": "engine_builder.pipeline.build",
    "engine_builder.build_options": "engine_builder.pipeline.options",
    "engine_builder.caches.formats": "engine_builder.quantize.caches.formats",
    "engine_builder.caches.formats:Entry": "engine_builder.quantize.caches.formats:ScaleEntry",
    "engine_builder.caches.imported": "engine_builder.pipeline.imported_cache",
    "engine_builder.caches.scales": "engine_builder.quantize.caches.scales",
    "engine_builder.calibration.arrays": "engine_builder.data.arrays",
    "engine_builder.calibration.data": "engine_builder.data.samples",
    "engine_builder.calibration.masks": "engine_builder.data.images",
    "engine_builder.calibration.methods": "engine_builder.quantize.calibration.methods",
    "engine_builder.calibration.pictures": "engine_builder.data.images",
    "engine_builder.calibration.pictures:PictureFile": "engine_builder.data.images:ImageFile",
    "engine_builder.calibration.statistics": "engine_builder.quantize.calibration.statistics",
    "engine_builder.calibration.store": "engine_builder.quantize.calibration.store",
    "engine_builder.changes": "engine_builder.ir.changes",
    "engine_builder.ci.reports": "engine_builder.ci.output",
    "engine_builder.ci.runner": "engine_builder.ci.run",
    "engine_builder.convert": "engine_builder.pipeline.convert",
    "engine_builder.dialects.activations": "engine_builder.normalize.dialects.activations",
    "engine_builder.dialects.codes": "engine_builder.normalize.dialects.codes",
    "engine_builder.dialects.counting": "engine_builder.normalize.dialects.codes",
    "engine_builder.dialects.counting:counting_rule": (
        "engine_builder.normalize.dialects.codes:rounding_parameters"
    ),
    "engine_builder.dialects.fake_quant": "engine_builder.normalize.dialects.fake_quant",
    "engine_builder.dialects.integer": "engine_builder.normalize.dialects.integer",
    "engine_builder.dialects.lift": "engine_builder.normalize.dialects.lift",
    "engine_builder.dialects.qoperator": "engine_builder.normalize.dialects.qoperator",
    "engine_builder.dialects.reference": "engine_builder.normalize.dialects.reference",
    "engine_builder.dialects.reference:with_sound_kernels": (
        "engine_builder.normalize.dialects.reference:with_safe_kernels"
    ),
    "engine_builder.dialects.repair": "engine_builder.normalize.dialects.repair",
    "engine_builder.dialects.weights": "engine_builder.normalize.dialects.weights",
    "engine_builder.engine.child": "engine_builder.engine.builder.child",
    "engine_builder.engine.compile": "engine_builder.engine.builder.compile",
    "engine_builder.engine.compile:Request": "engine_builder.engine.builder.compile:CompileOptions",
    "engine_builder.engine.failures": "engine_builder.engine.build",
    "engine_builder.engine.implicit": "engine_builder.engine.builder.implicit",
    "engine_builder.engine.job:Job": "engine_builder.engine.job:BuilderRequest",
    "engine_builder.engine.job:Refusal": "engine_builder.engine.job:BuilderFailure",
    "engine_builder.engine.kernels": "engine_builder.engine.builder.kernels",
    "engine_builder.engine.recipe": "engine_builder.engine.builder.recipe",
    "engine_builder.engine.toolkit": "engine_builder.engine.builder.toolkit",
    "engine_builder.engine.verify": "engine_builder.engine.builder.verify",
    "engine_builder.evaluation.average_precision": "quantrt.vision.tasks.average_precision",
    "engine_builder.evaluation.bootstrap": "engine_builder.evaluate.labels.scoring",
    "engine_builder.evaluation.classes": "engine_builder.evaluate.labels.classes",
    "engine_builder.evaluation.coco": "engine_builder.evaluate.labels.coco",
    "engine_builder.evaluation.data": "engine_builder.evaluate.labels.data",
    "engine_builder.evaluation.data:PICTURE_FOLDERS": "engine_builder.evaluate.labels.data:IMAGE_FOLDERS",
    "engine_builder.evaluation.data:picture_paths": "engine_builder.evaluate.labels.data:image_paths",
    "engine_builder.evaluation.evaluate": "engine_builder.pipeline.evaluate",
    "engine_builder.evaluation.layouts": "engine_builder.evaluate.labels.data",
    "engine_builder.evaluation.masks": "engine_builder.evaluate.labels.masks",
    "engine_builder.evaluation.masks:IGNORED": "quantrt.vision.tasks.segmentation:IGNORED",
    "engine_builder.evaluation.mean_iou": "quantrt.vision.tasks.segmentation",
    "engine_builder.evaluation.orientation": "engine_builder.evaluate.labels.orientation",
    "engine_builder.evaluation.orientation:Turn": "engine_builder.evaluate.labels.orientation:Orientation",
    "engine_builder.evaluation.orientation:turn_boxes": (
        "engine_builder.evaluate.labels.orientation:orient_boxes"
    ),
    "engine_builder.evaluation.orientation:turn_mask": (
        "engine_builder.evaluate.labels.orientation:orient_mask"
    ),
    "engine_builder.evaluation.orientation:turn_of_labels": (
        "engine_builder.evaluate.labels.orientation:label_orientation"
    ),
    "engine_builder.evaluation.result": "engine_builder.evaluate.result",
    "engine_builder.evaluation.result:Labelled": "engine_builder.evaluate.result:LabelledScores",
    "engine_builder.evaluation.scoring": "engine_builder.evaluate.labels.scoring",
    "engine_builder.evaluation.scoring:find_truth": (
        "engine_builder.evaluate.labels.scoring:find_ground_truth"
    ),
    "engine_builder.evaluation.source": "engine_builder.pipeline.evaluate",
    "engine_builder.evaluation.summary": "engine_builder.pipeline.evaluate",
    "engine_builder.evaluation.truth": "engine_builder.evaluate.labels.data",
    "engine_builder.evaluation.truth:Objects": "quantrt.vision.tasks.average_precision:Objects",
    "engine_builder.evaluation.truth:Truth": "engine_builder.evaluate.labels.data:GroundTruth",
    "engine_builder.evaluation.yolo": "engine_builder.evaluate.labels.yolo",
    "engine_builder.export.request:Request": "engine_builder.export.request:ExportOptions",
    "engine_builder.export.request:Subject": "engine_builder.export.request:LoadedModel",
    "engine_builder.export.spec_text:spec_text": "quantrt.spec.file:spec_text",
    "engine_builder.export.wrappers:picture": "engine_builder.export.wrappers:example_image",
    "engine_builder.find_spec": "engine_builder.specs.find",
    "engine_builder.find_spec:proposing": "engine_builder.specs.find:suggest_presets_on_error",
    "engine_builder.fit": "engine_builder.specs.fit",
    "engine_builder.float_model": "engine_builder.ir.float_model",
    "engine_builder.graph.edit": "engine_builder.ir.edit",
    "engine_builder.graph.export": "engine_builder.ir.export",
    "engine_builder.graph.fold": "engine_builder.ir.fold",
    "engine_builder.graph.load": "engine_builder.ir.load",
    "engine_builder.graph.opset": "engine_builder.ir.load",
    "engine_builder.graph.opset:converted": "engine_builder.ir.load:convert_opset",
    "engine_builder.graph.run": "engine_builder.ir.run",
    "engine_builder.graph.run:loads": "engine_builder.ir.run:can_load",
    "engine_builder.graph.shapes": "engine_builder.ir.shapes",
    "engine_builder.inspection.checks": "engine_builder.checks.structure",
    "engine_builder.inspection.dialect": "engine_builder.checks.dialect",
    "engine_builder.inspection.findings": "engine_builder.checks.findings",
    "engine_builder.inspection.layers": "engine_builder.checks.layers",
    "engine_builder.inspection.logs": "engine_builder.inspection.explain",
    "engine_builder.inspection.operands": "engine_builder.checks.operands",
    "engine_builder.inspection.operator_lists": "engine_builder.checks.targets",
    "engine_builder.inspection.parameters": "engine_builder.checks.parameters",
    "engine_builder.inspection.portable": "engine_builder.checks.portable",
    "engine_builder.inspection.rules": "engine_builder.checks.rules",
    "engine_builder.inspection.support": "engine_builder.checks.support",
    "engine_builder.inspection.support:Setting": "engine_builder.checks.support:Restriction",
    "engine_builder.inspection.survey": "engine_builder.checks.survey",
    "engine_builder.inspection.tensor_types": "engine_builder.checks.tensor_types",
    "engine_builder.legacy.folder": "engine_builder.engine.legacy.folder",
    "engine_builder.legacy.graph": "engine_builder.engine.legacy.graph",
    "engine_builder.legacy.opset": "engine_builder.engine.legacy.opset",
    "engine_builder.normalize:Normalized": "engine_builder.normalize.steps:Normalized",
    "engine_builder.normalize:normalize": "engine_builder.normalize.steps:normalize",
    "engine_builder.operators": "engine_builder.ir.operators",
    "engine_builder.passes.affine": "engine_builder.normalize.passes.affine",
    "engine_builder.passes.clamps": "engine_builder.normalize.passes.clamps",
    "engine_builder.passes.layout": "engine_builder.normalize.passes.layout",
    "engine_builder.passes.lower_opset": "engine_builder.normalize.passes.opset",
    "engine_builder.passes.precision": "engine_builder.normalize.passes.precision",
    "engine_builder.passes.raise_opset": "engine_builder.normalize.passes.opset",
    "engine_builder.prepare": "engine_builder.pipeline.prepare",
    "engine_builder.prepare:Job": "engine_builder.pipeline.prepare:PreparedModel",
    "engine_builder.preview": "engine_builder.inspection.preview",
    "engine_builder.quantization.coverage": "engine_builder.quantize.coverage",
    "engine_builder.quantization.placement": "engine_builder.quantize.placement",
    "engine_builder.quantization.plan": "engine_builder.quantize.plan",
    "engine_builder.quantization.portable": "engine_builder.quantize.portable",
    "engine_builder.quantization.quantize": "engine_builder.quantize.steps",
    "engine_builder.quantization.saturation": "engine_builder.normalize.passes.saturation",
    "engine_builder.quantization.weights": "engine_builder.quantize.weights",
    "engine_builder.recovery.bias": "engine_builder.quantize.recovery.bias",
    "engine_builder.recovery.distortion": "engine_builder.quantize.recovery.distortion",
    "engine_builder.recovery.equalize": "engine_builder.quantize.recovery.equalize",
    "engine_builder.recovery.fallback": "engine_builder.quantize.recovery.fallback",
    "engine_builder.recovery.harm": "engine_builder.quantize.recovery.fallback",
    "engine_builder.recovery.harm:measure_harms": (
        "engine_builder.quantize.recovery.fallback:measure_sensitivity"
    ),
    "engine_builder.recovery.rounding": "engine_builder.quantize.recovery.rounding",
    "engine_builder.recovery.search": "engine_builder.quantize.recovery.search",
    "engine_builder.recovery.search:HARMFUL": "engine_builder.quantize.recovery.solution:TOO_SENSITIVE",
    "engine_builder.report.elements": "engine_builder.evaluate.report.elements",
    "engine_builder.report.facts": "engine_builder.evaluate.report.facts",
    "engine_builder.report.layers": "engine_builder.evaluate.report.layers",
    "engine_builder.report.markdown": "engine_builder.evaluate.report.markdown",
    "engine_builder.report.page": "engine_builder.evaluate.report.page",
    "engine_builder.report.pictures": "engine_builder.evaluate.report.images",
    "engine_builder.report.pictures:pictures_section": "engine_builder.evaluate.report.images:images_section",
    "engine_builder.serving_graph.agreement": "engine_builder.ir.sqnr",
    "engine_builder.serving_graph.batch": "engine_builder.engine.serving_graph.batch",
    "engine_builder.serving_graph.batch:joins_requests": (
        "engine_builder.engine.serving_graph.batch:batching_is_exact"
    ),
    "engine_builder.serving_graph.derive": "engine_builder.engine.serving_graph.derive",
    "engine_builder.serving_graph.half": "engine_builder.engine.serving_graph.half",
    "engine_builder.serving_graph.half:in_half": "engine_builder.engine.serving_graph.half:convert_to_fp16",
    "engine_builder.serving_graph.labels": "engine_builder.engine.serving_graph.labels",
    "engine_builder.serving_graph.labels:give_labels": (
        "engine_builder.engine.serving_graph.labels:append_argmax"
    ),
    "engine_builder.serving_graph.pixels": "engine_builder.engine.serving_graph.pixels",
    "engine_builder.serving_graph.pixels:take_pixels": (
        "engine_builder.engine.serving_graph.pixels:prepend_preprocessing"
    ),
    "engine_builder.serving_graph.tail": "engine_builder.engine.serving_graph.tail",
    "engine_builder.serving_graph.unquantize": "engine_builder.engine.serving_graph.unquantize",
    "engine_builder.summary": "engine_builder.pipeline.summary",
    "engine_builder.targets": "engine_builder.checks.targets",
    "engine_builder.targets:Limits": "engine_builder.checks.targets:TargetLimits",
    "engine_builder.triton.config": "engine_builder.engine.triton.config",
    "engine_builder.triton.models": "engine_builder.engine.triton.models",
    "engine_builder.triton.repository": "engine_builder.engine.triton.repository",
    "engine_builder.verify": "engine_builder.pipeline.verify",
    "engine_builder.verify:blaming_an_invalid_source": (
        "engine_builder.pipeline.verify:diagnose_invalid_source"
    ),
    "engine_builder.write": "engine_builder.pipeline.write",
    "quantrt.advice": "quantrt.console",
    "quantrt.bench.command": "quantrt.cli.bench.command",
    "quantrt.bench.measure": "quantrt.cli.bench.measure",
    "quantrt.bench.measure:made_up_picture": "quantrt.cli.bench.measure:synthetic_jpeg",
    "quantrt.bench.report": "quantrt.cli.bench.measure",
    "quantrt.demo.client": "quantrt.cli.demo.processes",
    "quantrt.demo.command": "quantrt.cli.demo.command",
    "quantrt.demo.processes": "quantrt.cli.demo.processes",
    "quantrt.demo.tour": "quantrt.cli.demo.tour",
    "quantrt.doctor.command": "quantrt.cli.doctor.command",
    "quantrt.doctor.containers": "quantrt.cli.doctor.containers",
    "quantrt.doctor.findings": "quantrt.cli.doctor.findings",
    "quantrt.doctor.findings:Report": "quantrt.cli.doctor.findings:DoctorReport",
    "quantrt.doctor.jetson": "quantrt.cli.doctor.jetson",
    "quantrt.doctor.self_test": "quantrt.cli.doctor.self_test",
    "quantrt.doctor.software": "quantrt.cli.doctor.software",
    "quantrt.files:PICTURE_SUFFIXES": "quantrt.files:IMAGE_SUFFIXES",
    "quantrt.labels": "quantrt.spec.labels",
    "quantrt.manifest": "quantrt.bundle.manifest",
    "quantrt.model": "quantrt.runtime.model",
    "quantrt.runtime.children:Finished": "quantrt.runtime.children:ChildResult",
    "quantrt.runtime.cuda": "quantrt.runtime.tensorrt.cuda",
    "quantrt.runtime.cuda_python_stream": "quantrt.runtime.tensorrt.cuda_python_stream",
    "quantrt.runtime.engine_options": "quantrt.runtime.tensorrt.options",
    "quantrt.runtime.engine_options:PICTURE_BATCH": "quantrt.runtime.tensorrt.options:IMAGE_MAX_BATCH",
    "quantrt.runtime.engine_options:Settings": "quantrt.runtime.tensorrt.options:EngineSettings",
    "quantrt.runtime.engines": "quantrt.runtime.tensorrt.engines",
    "quantrt.runtime.execution": "quantrt.runtime.tensorrt.execution",
    "quantrt.runtime.gpu": "quantrt.runtime.tensorrt.backend",
    "quantrt.runtime.lanes": "quantrt.runtime.tensorrt.contexts",
    "quantrt.runtime.lanes:Lanes": "quantrt.runtime.tensorrt.contexts:ContextPool",
    "quantrt.runtime.machine": "quantrt.runtime.tensorrt.machine",
    "quantrt.runtime.machine:Answer": "quantrt.runtime.tensorrt.machine:ProbeResult",
    "quantrt.runtime.owner": "quantrt.runtime.tensorrt.contexts",
    "quantrt.runtime.pictures": "quantrt.runtime.image_backend",
    "quantrt.runtime.pictures:PictureBackend": "quantrt.runtime.image_backend:ImageBackend",
    "quantrt.runtime.plans": "quantrt.runtime.tensorrt.plans",
    "quantrt.runtime.probe": "quantrt.runtime.tensorrt.probe",
    "quantrt.runtime.pycuda_stream": "quantrt.runtime.tensorrt.pycuda_stream",
    "quantrt.runtime.saved_settings": "quantrt.runtime.tensorrt.engines",
    "quantrt.runtime.tail": "quantrt.runtime.tensorrt.tail",
    "quantrt.runtime.trt_log": "quantrt.runtime.tensorrt.plans",
    "quantrt.spec_file": "quantrt.spec.file",
    "quantrt.ultralytics": "quantrt.spec.ultralytics",
    "quantrt.vision.classification": "quantrt.vision.results",
    "quantrt.vision.decoders.base:Result": "quantrt.vision.results:Result",
    "quantrt.vision.decoders.binary": "quantrt.vision.decoders.semantic",
    "quantrt.vision.decoders.scores": "quantrt.vision.decoders.base",
    "quantrt.vision.decoders:Result": "quantrt.vision.results:Result",
    "quantrt.vision.decoders:decoder_class": "quantrt.vision.tasks:decoder_class",
    "quantrt.vision.draw:draw": "quantrt.vision.results:draw",
    "quantrt.vision.images:PictureError": "quantrt.vision.images:ImageError",
    "quantrt.vision.instances": "quantrt.vision.results",
    "quantrt.vision.listing:describe": "quantrt.vision.tasks:describe_reply",
    "quantrt.vision.pipeline": "quantrt.spec.pipeline",
    "quantrt.vision.png": "quantrt.vision.masks",
    "quantrt.vision.polygons": "quantrt.vision.masks",
    "quantrt.vision.polygons:outline_classes": "quantrt.vision.tasks.segmentation:outline_classes",
    "quantrt.vision.rle": "quantrt.vision.masks",
    "service.announce": "service.server",
    "service.bodies": "service.context",
    "service.bodies:discard_body": "service.http.replies:discard_body",
    "service.connections": "service.http.connections",
    "service.context:Context": "service.context:ServerContext",
    "service.discovery": "service.models.discovery",
    "service.discovery:Location": "service.models.discovery:BundleLocation",
    "service.dispatch": "service.context",
    "service.dispatch:Outcome": "service._released:Outcome",
    "service.dispatch:check_room": "service.context:check_queue",
    "service.dispatch:dispatch": "service._released:dispatch",
    "service.dispatch:issue_ticket": "service.context:start_deadline",
    "service.failures": "service.http.replies",
    "service.failures:explain": "service.http.replies:to_http_error",
    "service.failures:handle_failures": "service.http.replies:add_error_handlers",
    "service.failures:report": "service.http.replies:report_error",
    "service.gpu_metrics": "service.telemetry.gpu",
    "service.guard": "service.http.middleware",
    "service.guard:Guard": "service.http.middleware:AccessControl",
    "service.jobs": "service.scheduling.scheduler",
    "service.jobs:Answer": "service._released:Answer",
    "service.jobs:Job": "service._released:Job",
    "service.jobs:STAGES": "service.telemetry.metrics:STAGES",
    "service.jobs:Ticket": "service.scheduling.scheduler:Deadline",
    "service.listener": "service.http.connections",
    "service.loader": "service.models.repository",
    "service.loader:Loader": "service.models.repository:MainThreadExecutor",
    "service.logs": "service.telemetry.logs",
    "service.machine": "service.scheduling.resources",
    "service.machine:return_free_memory": "quantrt.vision.buffers:return_free_memory",
    "service.machine:tune_process": "quantrt.vision.buffers:tune_process",
    "service.metrics": "service.telemetry.metrics",
    "service.multipart": "service.http.uploads",
    "service.page": "service.routes.pages",
    "service.picture_routes": "service.routes.images",
    "service.picture_routes:add_picture_routes": "service.routes.images:add_image_routes",
    "service.picture_routes:unpacked": "service._released:unpacked",
    "service.pictures": "service.models.jobs",
    "service.pictures:Order": "service._released:Order",
    "service.pictures:PictureJob": "service._released:PictureJob",
    "service.pictures:task_of": "service._released:task_of",
    "service.refusals": "service.errors",
    "service.refusals:Refusal": "service._released:Refusal",
    "service.replies": "service.http.replies",
    "service.replies:model_reply": "service._released:model_reply",
    "service.repository": "service.models.repository",
    "service.repository:Repository": "service.models.repository:ModelRepository",
    "service.routing": "service.routes.images",
    "service.scheduler": "service.scheduling.scheduler",
    "service.schemas": "service.http.schemas",
    "service.schemas:ClassifyParameters": "service._released:ClassifyParameters",
    "service.schemas:ClassifyReply": "service._released:ClassifyReply",
    "service.schemas:CocoRle": "quantrt.vision.tasks.segmentation:CocoRle",
    "service.schemas:DetectParameters": "service._released:DetectParameters",
    "service.schemas:DetectReply": "service._released:DetectReply",
    "service.schemas:Detection": "quantrt.vision.tasks.detection:Detection",
    "service.schemas:PICTURE_BODY": "service.http.schemas:IMAGE_BODY",
    "service.schemas:Parameters": "service.http.schemas:ImageQuery",
    "service.schemas:Polygon": "quantrt.vision.tasks.segmentation:Polygon",
    "service.schemas:ScoredClass": "quantrt.vision.tasks.classification:ScoredClass",
    "service.schemas:Segment": "quantrt.vision.tasks.segmentation:Segment",
    "service.schemas:SegmentParameters": "service._released:SegmentParameters",
    "service.schemas:SegmentReply": "service._released:SegmentReply",
    "service.served": "service.models.served",
    "service.settings:Settings": "service.settings:ServerSettings",
    "service.status_routes": "service.routes.status",
    "service.stopping": "service.http.middleware",
    "service.stopping:Farewell": "service.http.middleware:CloseWhenStopping",
    "service.stream_route": "service.routes.stream",
    "service.tasks": "service._released",
    "service.tracing": "service.http.middleware",
    "service.tracing:Tracing": "service.http.middleware:RequestLogging",
    "service.uploads": "service.http.uploads",
    "service.uploads:MAX_PICTURES": "service.http.uploads:MAX_IMAGES",
    "service.uploads:Upload": "service._released:Upload",
    "service.uploads:is_bare_picture": "service.http.uploads:is_image_file",
    "service.uploads:unpack": "service._released:unpack",
    "service.usage": "service.telemetry.metrics",
    "service.usage:Usage": "service.telemetry.metrics:ModelStatistics",
    "service.v2.infer": "service.routes.kserve.infer",
    "service.v2.infer:TensorJob": "service._released:TensorJob",
    "service.v2.metadata": "service.routes.kserve.metadata",
    "service.v2.reply": "service.routes.kserve.protocol",
    "service.v2.reply:write_reply": "service._released:write_reply",
    "service.v2.repository": "service.routes.kserve.repository",
    "service.v2.request": "service.routes.kserve.protocol",
    "service.v2.request:Header": "service.routes.kserve.protocol:InferHeader",
    "service.v2.request:Output": "service.routes.kserve.protocol:RequestedOutput",
    "service.warmup": "service.models.served",
}


def _look_up(old_module: str, name: str) -> Any:
    if new := MOVED.get(f"{old_module}:{name}"):
        module, _, new_name = new.partition(":")
        return getattr(importlib.import_module(module), new_name)
    if name == "__all__" and old_module in MOVED:
        current = [each for each in dir(importlib.import_module(MOVED[old_module])) if each[0] != "_"]
        return current + [key.partition(":")[2] for key in MOVED if key.startswith(f"{old_module}:")]
    if old_module in MOVED and not name.startswith("__"):
        return getattr(importlib.import_module(MOVED[old_module]), name)
    if f"{old_module}.{name}" in _OLD_MODULES:
        return importlib.import_module(f"{old_module}.{name}")
    raise AttributeError(f"module '{old_module}' has no attribute '{name}'")


class _Loader:
    """Gives a module a `__getattr__` for its moved names. `inner` loads the module if it still exists."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._inner:
            self._inner.exec_module(module)
        vars(module).setdefault("__getattr__", partial(_look_up, module.__name__))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        # A folder with no origin is what an upgraded checkout leaves of an old package: its __pycache__.
        if spec is None or spec.origin is None:
            spec = ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


# Every module that the table names, and every package above one.
_OLD_MODULES = {
    ".".join(parts[:end])
    for parts in (key.partition(":")[0].split(".") for key in MOVED)
    for end in range(2, len(parts) + 1)
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())
