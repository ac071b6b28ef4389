"""The main job: load, read data, plan, rewrite, export, verify."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantkit import progress
from quantkit.api.budget_options import BudgetOptions
from quantkit.api.calibration import check_statistics, open_statistics
from quantkit.api.decoders.routing import goes_as_decoder, hinting_at_tokenizer, tokenizer_hints
from quantkit.api.delivery import Delivery
from quantkit.api.edge_options import edges_of, take_bytes_as_pixels
from quantkit.api.long_run import LongRun, identity_of
from quantkit.api.metadata import keep_metadata_true
from quantkit.api.metrics import Metric
from quantkit.api.option_values import REQUIREMENTS
from quantkit.api.outputs import paths_in
from quantkit.api.recipe_options import RecipeOptions, open_recipe
from quantkit.api.release_options import ReleaseOptions
from quantkit.api.requirement import check_requirement
from quantkit.api.result import GraphResult, Result
from quantkit.api.retrial import Retrial, retrying
from quantkit.api.run_options import RunOptions, data_for_advice
from quantkit.api.source import InputShapes, LoadedModel, PathArgument, open_model
from quantkit.calibrator import Statistics
from quantkit.data import DataOptions, Share, Splits, data_warnings
from quantkit.data.splits import ENOUGH_TO_GRADE, by_signature, regardless_of_order, with_indices
from quantkit.errors import check_choice
from quantkit.execution import scratch_file
from quantkit.execution.spares import keeping_spares, start_spares
from quantkit.planner import make_plan
from quantkit.planner.calibration import Calibration
from quantkit.report import build_report
from quantkit.rewriter import rewrite
from quantkit.targets.c_self_test import candidates
from quantkit.targets.cmsis_nn import fallback_warnings
from quantkit.verifier import verify

_TO_VERIFY = Share(0.1, most=32, most_steps=512, wanted=12)
# To show that 95% of indices are right takes 73 of them, and a sample may give only one.
_TO_COUNT = Share(0.1, most=128, most_steps=512, wanted=128)
# Powers of two for float16 take few samples, so half may go to the verdict.
_BESIDE_RESCALING = Share(0.5, most=16, most_steps=512)
# A budget is a promise, so it is confirmed on more.
_TO_CONFIRM = Share(0.25, most=256, most_steps=2048)
# Statistics from elsewhere may have seen the samples that we hold out. Over this many samples, no
# one of them has much part in the ranges.
_SETTLED_RANGES = 100


@keeping_spares()
def quantize(
    model: PathArgument | LoadedModel,
    data: object = None,
    *,
    recipe: PathArgument | None = None,
    target: str = "cpu",
    effort: str = "standard",
    require: str | None = None,
    stats: Statistics | PathArgument | None = None,
    plan: PathArgument | None = None,
    io: str | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    integer_only: bool = False,
    per_tensor: bool = False,
    oldest_runtime: str | None = None,
    runtime_python: PathArgument | None = None,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    eval_data: object = None,
    metric: Metric | None = None,
    evaluate: Callable[[Path], float] | None = None,
    max_size: int | None = None,
    max_arena: int | None = None,
    optimize: str | None = None,
    signatures: Sequence[str] = (),
    input_shapes: InputShapes | None = None,
    layout: str | None = None,
    outputs: Sequence[str] = (),
    split_outputs: bool = False,
    fold_normalization: bool = False,
    data_options: DataOptions | None = None,
    state_pairs: Mapping[str, str] | None = None,
    custom_op_libraries: Sequence[PathArgument] = (),
    accelerator: str | None = None,
    constants: str | None = None,
    reset_signature: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    context: int | None = None,
    tokenizer: PathArgument | None = None,
    checkpoint: PathArgument | None = None,
) -> Result:
    """Quantize a float model, and verify the file on the target's runtime.

    `model` is a SavedModel, a .keras, .h5, .pb, .tflite or .onnx file, or the result of `load`.
    `data` is a file, a folder, arrays or any iterable of samples. With it and no `recipe`, a good
    8-bit file is chosen. Without it the recipe is "dynamic-int8". docs/api.md describes every
    option. Whatever the caller can put right raises `QuantkitError`. So does a verdict worse than
    `require`, with the `report` on it.

    A language model is a Hugging Face checkpoint folder, or a .tflite with a `tokenizer`. Its data
    is text, and docs/decoders.md has its options.
    """
    if goes_as_decoder(model, tokenizer, context):
        arguments = dict(locals())
        # Other models need not wait for these modules.
        from quantkit.api.decoders.quantization import quantize_decoder

        return quantize_decoder(**arguments)

    # Whatever can be refused without the model is refused first.
    if require is not None:
        check_choice("verdict to require", require, REQUIREMENTS)
    delivery = Delivery.of(target, accelerator, constants, reset_signature)
    running = RunOptions.of(data_options, state_pairs, custom_op_libraries)
    limits = BudgetOptions(
        min_sqnr, max_drop, eval_data, metric, evaluate, max_size, max_arena, optimize
    )
    limits.check(delivery.target, has_data=data is not None)
    named, saved = open_recipe(recipe, plan, limits.given)
    if saved:
        per_tensor = per_tensor or saved.per_tensor
        oldest_runtime = oldest_runtime or saved.oldest_runtime
    releases = ReleaseOptions.of(oldest_runtime, runtime_python, delivery)
    delivery = releases.narrowing(delivery, per_tensor)
    settings = RecipeOptions(
        delivery.target,
        named,
        saved,
        effort,
        (input_type or io, output_type or io),
        integer_only,
        per_tensor,
        has_data=data is not None,
        has_stats=stats is not None,
    )
    recipe_file = settings.recipe_file(recipe)
    inputs = paths_in(model, data, eval_data, stats, recipe, plan, custom_op_libraries)
    long_run = LongRun.of(workers, scheduler, checkpoint, inputs)
    statistics = open_statistics(stats)
    edges = edges_of(outputs, split_outputs, fold_normalization, data_options)
    if settings.saved:
        edges = edges.over(settings.saved.edges)

    start_spares()
    static = delivery.target.fixed_shapes
    with hinting_at_tokenizer(model):
        loaded = open_model(
            model, signatures, input_shapes, layout, static, edges, running.state_pairs
        )
    settings = settings.for_model(loaded)
    delivery.check(loaded)
    loaded = settings.applied_to(running.applied_to(loaded))
    releases.check(loaded)
    check_statistics(statistics, loaded, delivery.target)
    request = settings.request(loaded)
    running = running.reading_for(loaded)

    confirms = limits.given or bool(settings.saved and settings.saved.from_budget)
    with hinting_at_tokenizer(model):
        samples = opened = None if data is None else running.open(data, loaded)
    sets_ranges = settings.takes_ranges_from_samples
    warnings = data_warnings(samples, loaded, sets_ranges) if samples else []
    # The model as it was loaded, so with its edges, and the samples as they were opened, since an
    # iterable may be read only once.
    again = partial(
        quantize,
        loaded,
        opened,
        target=target,
        input_type=settings.io_types[0],
        integer_only=request.integer_only,
        per_tensor=request.per_tensor,
        oldest_runtime=oldest_runtime,
        runtime_python=runtime_python,
        accelerator=accelerator,
        constants=constants,
        reset_signature=reset_signature,
    )
    splits, scarce = None, False
    fits = settings.fits_to_samples(loaded) or confirms
    if samples and (fits or delivery.target.computes_in_float16):
        samples = regardless_of_order(samples) if request.chooses else samples
        hold = _TO_CONFIRM if confirms else _to_verify(loaded) if fits else _BESIDE_RESCALING
        splits = Splits.of(samples, hold=hold)
        scarce = fits and min(map(len, by_signature(samples.signatures))) < ENOUGH_TO_GRADE
        samples = splits.hold or splits.seen
    identity, calibration = partial(identity_of, loaded, opened), retrying.get() or Calibration()
    with long_run.working(identity), limits.budget(loaded, running, delivery) as budget:
        request = replace(request, budget=budget)
        decided = make_plan(loaded, request, splits, statistics, settings.saved, calibration)
    if settings.saved:
        warnings += settings.saved.warnings(loaded, decided.model)

    progress.report("Writing")
    take_bytes_as_pixels(decided)
    warnings += keep_metadata_true(decided, loaded)
    exported = delivery.export(rewrite(decided))
    limits.check_size(exported.size)

    with scratch_file(exported, "quantized.tflite") as path:
        # What is saved is the very file that is verified, whatever becomes of the source.
        exported = exported.as_written(path)
        if delivery.accelerator:
            progress.report("Compiling for the NPU")
        npu = delivery.compile(path)
        warnings += fallback_warnings(decided, npu)
        unseen = bool(splits.hold if splits else samples)
        held_out: bool | None = unseen
        if statistics is not None and splits and unseen:
            held_out = None if statistics.sample_count >= _SETTLED_RANGES else False
        runtime = delivery.target.runtime
        verification = verify(
            loaded,
            path,
            samples,
            runtime=runtime,
            guest=releases.guest,
            held_out=held_out,
            # A budget has been confirmed on the held-out samples, and is reported on them.
            fitted=splits.seen if splits and not confirms else None,
            extremes=with_indices(splits.seen, decided.extreme_samples) if splits else None,
            seen=calibration.outputs,
            scarce=scarce,
        )
        loaded.mapped.check_unchanged()
        data_name, flags = data_for_advice(data)
        parts = loaded.source, running, settings, delivery, releases
        notes = limits.notes() + releases.notes() + long_run.notes
        report = build_report(
            verification,
            plan=decided,
            request=request,
            npu=npu,
            source=str(loaded.source.path),
            data=data_name,
            options=flags + [word for part in parts for word in part.flags()],
            output_type=settings.io_types[1],
            recipe_file=recipe_file,
            retry=Retrial(again, running, settings.io_types[1], request.budget, calibration),
            figures_only=retrying.get() is not None,
            check_source=loaded.mapped.check_unchanged,
            notes=notes + tokenizer_hints(model),
            warnings=[*warnings, *limits.warnings()],
        )
    check_requirement(report, require)
    inputs.append(loaded.source.path)
    testable = delivery.target.c_source and verification.sample_count
    for_c = candidates(opened or verification.samples) if testable else []
    return GraphResult(
        report,
        exported,
        decided,
        verification,
        npu,
        delivery,
        inputs,
        loaded.mapped,
        for_c,
        long_run,
    )


def _to_verify(model: LoadedModel) -> Share:
    outputs = (tensor for signature in model.signatures for tensor in signature.graph.outputs)
    counted = any(not t.is_float and math.prod(t.allocated_shape) < 8 for t in outputs)
    return _TO_COUNT if counted else _TO_VERIFY
