"""The design principles, applied to a network that exists already.

Each step reads a trace of the network and proposes plans, which are lists of the edits in `models/edits.py`.
The first plan that runs is taken.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

from timm.layers import HardSwish
from torch import nn

from ra_blocks.core.arguments import check_bool, check_choice, check_number, some_of
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.layers.squeeze_excite import hidden_width
from ra_blocks.models.edits import (
    Edit,
    OverlappingPatches,
    apply_edits,
    feature_entries,
    relax,
    relaxation,
    unstrided,
)
from ra_blocks.models.fine_tuning import has_new_classifier
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.models.tracing import OTHER_KINKS, SMOOTH, Anatomy, Residual, Step, Trace, same_outputs, trace
from ra_blocks.models.weights import uncompiled

Network = TypeVar("Network", bound=nn.Module)

_KINKED_LAYERS = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.Hardswish: "hardswish",
    HardSwish: "hardswish",
}
_SHORTCUT_NAMES = ("downsample", "shortcut", "skip", "projection")


@dataclass
class RetrofitReport:
    """What `retrofit` did, which is the attribute `retrofit_report` of the network that it returns.

    Attributes:
        image_shape: The (channels, height, width) at which the network was traced and checked.
        changed: Sentences on what was done, under `strides`, `stem`, `se` or `activation`.
        left: Under the same keys, a sentence for each part that was not changed, with the reason.
        keeps_function: Whether the new network starts with the old one's outputs.

    Examples:
        >>> import torchvision
        >>> from ra_blocks import retrofit
        >>> report = retrofit(torchvision.models.resnet18(), stem=False, verbose=False).retrofit_report
        >>> list(report.changed), report.keeps_function
        (['se', 'activation'], True)
    """

    image_shape: tuple[int, ...]
    changed: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, list[str]] = field(default_factory=dict)
    keeps_function: bool = True

    def __str__(self) -> str:
        if self.keeps_function:
            return f"{changes_in(self)}\n  The network starts with the same outputs as before."
        cause = "A new stem" if self.changed.keys() & {"strides", "stem"} else "This"
        return f"{changes_in(self)}\n  {cause} changes the function: fine-tune the network before using it."


def changes_in(report: RetrofitReport) -> str:
    """The report without its advice, for a network that has learned nothing yet."""
    lines = [f"Retrofit, traced on images of {'×'.join(map(str, report.image_shape))}:"]
    for word, sentences in (("Changed", report.changed), ("Left", report.left)):
        lines += [f"  {word}: {sentence}" for listed in sentences.values() for sentence in listed]
    return "\n".join(lines)


@dataclass
class Plan:
    """One way to apply a principle. `changed` says what `edits` do, and `left` what they leave and why."""

    edits: list[Edit] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


def _named(names: list[str]) -> str:
    return some_of([name or "the network's own forward" for name in dict.fromkeys(names)])


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _is_plain_layer(step: Step, trace: Trace, kind: type | tuple[type, ...]) -> bool:
    """Whether a layer that runs nowhere else made this step, so that editing it changes this step alone."""
    return isinstance(trace.module(step.owner), kind) and trace.calls[step.owner] == 1


def _is_shrunk(trace: Trace) -> bool:
    """Whether a padded convolution makes one pixel, so that most of its weights meet only the padding."""
    return any(
        step.kernel > 1 and max(step.shape[2:]) == 1 and max(step.inputs[0].shape[2:]) < step.kernel
        for step in trace.steps
    )


def _stride_plan(anatomy: Anatomy) -> Plan:
    """Take the first halving out of the stem, so that every later layer works as on a larger image.

    The pooling is not postponed as well. Trained filters expect its output, and would have to learn anew.
    """
    trace, size = anatomy.trace, "×".join(map(str, anatomy.trace.images.shape[2:]))
    halvings = [
        step
        for step in anatomy.stem
        if _is_plain_layer(step, trace, (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d))
        and step.function.endswith("2d")
        and getattr(trace.module(step.owner), "stride", None) in (2, (2, 2))
    ]
    if not halvings:
        return Plan(left=[f"Images of {size} px shrink to one pixel, and the stem has no halving left."])
    first, why = halvings[0], f"Images of {size} px would shrink to one pixel"
    what = f"{first.owner} has stride 1" if first.is_conv else f"the pooling {first.owner} is gone"
    return Plan([{"do": "unstride", "at": first.owner}], [f"{why}, so {what}."])


def _stem_plans(anatomy: Anatomy, activation: str) -> Iterator[Plan]:
    """The ways to change the stem, starting with the paper's. The caller takes the first that runs."""
    conv, pool, trace = anatomy.first_conv, anatomy.stem_pool, anatomy.trace
    if conv is None:
        yield Plan(left=["The network has no convolution, so no stem was found."])
    elif anatomy.patch_size and _is_plain_layer(conv, trace, nn.Conv2d):
        yield Plan(
            [{"do": "overlap_patches", "at": conv.owner, "activation": activation}],
            [f"Overlapping convolutions, untrained, replace the {conv.kernel} px patches of {conv.owner}."],
        )
    elif pool is None:
        yield Plan(left=["The stem is convolutional and has no pooling, so there is nothing to postpone."])
    elif not anatomy.residuals:
        yield Plan(
            left=[f"The pooling in {_named([pool.owner])} stays: no residual block can take its stride."]
        )
    elif not _is_plain_layer(pool, trace, (nn.MaxPool2d, nn.AvgPool2d)):
        yield Plan(
            left=[
                f"The pooling in {_named([pool.owner])} stays: it is a function call or a shared layer. "
                "Make it an nn.MaxPool2d of its own."
            ]
        )
    elif not _halves(pool, anatomy.residuals[0]):
        yield Plan(
            left=[f"The pooling {pool.owner} stays: it is not the last halving before a block of stride 1."]
        )
    else:
        yield from _postponing(pool, anatomy.residuals[0], trace)


def _halves(pool: Step, block: Residual) -> bool:
    """Whether `pool` halves the resolution right before `block`, which keeps it."""
    before, after = pool.inputs[0].shape[2], pool.shape[2]
    is_last = not any(step.weight for step in block.fork.since(pool))
    return is_last and before > after >= (before - 1) // 2 and block.total.shape[2:] == pool.shape[2:]


def _postponing(pool: Step, block: Residual, trace: Trace) -> Iterator[Plan]:
    strided = [step for step in block.convs if step.kernel > 1][:1]
    strided += [step for step in block.shortcut if step.is_conv][:1]
    if strided and block.name and all(_is_plain_layer(step, trace, nn.Conv2d) for step in strided):
        edits: list[Edit] = [{"do": "move_pool", "at": pool.owner, "behind": None}]
        edits += [{"do": "stride", "at": step.owner} for step in strided]
        holder = trace.module(block.name)
        if getattr(holder, "stride", None) == 1:
            edits.append({"do": "stride", "at": block.name})
        text = f"The pooling {pool.owner} is gone, and {block.name} downsamples instead"
        if len(strided) == 2:
            yield Plan(edits, [f"{text}."])
        else:
            # A shortcut that does nothing may be an empty layer, or an attribute that the block looks for.
            empty = [name for name in block.fork.made_by if name.startswith(f"{block.name}.")]
            empty += [f"{block.name}.{n}" for n in _SHORTCUT_NAMES if getattr(holder, n, None) is None]
            for name in empty:
                shortcut = {"do": "shortcut", "at": name, "channels": block.fork.shape[1]}
                yield Plan([*edits, shortcut], [f"{text}, with a new 1×1 convolution as {name}."])
    if block.name and trace.calls[block.name] == 1:
        yield Plan(
            [{"do": "move_pool", "at": pool.owner, "behind": block.name}],
            [f"The pooling {pool.owner} now follows {block.name}, which runs at twice its resolution."],
            [f"{block.name} has no stride of its own, since it would not run with one."],
        )


def _gate_site(conv: Step, block: Residual, trace: Trace) -> str | None:
    """The layer that SE should follow: the last of `conv`, its norm and its activation that is not shared."""
    chain = [conv]
    while len(users := chain[-1].users) == 1 and users[0] in block.branch:
        step = users[0]
        if not (step.kink or step.function in (*SMOOTH, *OTHER_KINKS) or step.function.endswith("_norm")):
            break
        chain.append(step)
    for step in reversed(chain):
        for name in step.made_by:
            if name in step.owners and name != block.name and trace.calls[name] == 1:
                return name
    return None


def _gate_plan(anatomy: Anatomy, ratio: float, activation: str, *, identity: bool) -> Plan:
    plan, left, sites = Plan(), defaultdict(list), {}
    for block in anatomy.residuals:
        convs = [step for step in block.convs if step.weight[2:] == (3, 3)]
        site = _gate_site(convs[-1], block, anatomy.trace) if convs else None
        if block.gates:
            left["each has a gate already"].append(block.name)
        elif not convs:
            left["they have no 3×3 convolution"].append(block.name)
        elif site is None:
            left["their 3×3 convolution is shared or is a function call"].append(block.name)
        else:
            # As in the released networks, a bottleneck's hidden width follows the block's input.
            channels = convs[-1].shape[1]
            basis = channels if convs[-1] is block.convs[-1] else block.fork.shape[1]
            sites[site] = {"channels": channels, "hidden": hidden_width(basis, ratio)}
    plan.edits = [
        {"do": "gate", "at": site, **sizes, "activation": activation, "identity": identity}
        for site, sizes in sites.items()
    ]
    if sites:
        start = "as the identity" if identity else "at random"
        where = _counted(len(sites), "residual block")
        plan.changed = [
            f"SE with r = {ratio:g} is in {where}, after {_named(list(sites))}. It starts {start}."
        ]
    for reason, names in left.items():
        count = len(set(names) - {""}) + names.count("")
        plan.left.append(
            f"No SE was added to {_counted(count, 'residual block')} ({_named(names)}): {reason}."
        )
    if not anatomy.residuals:
        plan.left = ["No SE was added: the network has no residual block."]
    return plan


def _is_hard_sigmoid(step: Step) -> bool:
    """relu6(x + 3) / 6 is a gate or a part of hard swish, and would be ruined by another function."""
    source = step.inputs[0]
    return step.kink == ("relu6", 0) and source.function == "add" and source.constants == (3,)


def _activation_plans(trace: Trace, new: str, *, gradual: bool, blends: bool) -> Iterator[Plan]:
    """A plan whose layers leave their input alone, and then one for a network that needs them in place."""
    for keeps_inplace in (False, True):
        yield _activation_plan(trace, new, gradual, blends, keeps_inplace)


def _activation_plan(trace: Trace, new: str, gradual: bool, blends: bool, keeps_inplace: bool) -> Plan:
    steps = [step for step in trace.steps if step.kink]
    gates = [step for step in steps if _is_hard_sigmoid(step)]
    gate_layers = {trace.module(step.owner) for step in gates}
    layers = {
        name: layer
        for name, layer in trace.model.named_modules(remove_duplicate=False)
        if type(layer) in _KINKED_LAYERS and name and layer not in gate_layers
    }
    calls, stuck = dict[tuple[str, str, float], None](), []
    for step in steps:
        if step.owner not in layers and step.kink and not _is_hard_sigmoid(step):
            # A container would run a new layer as one of its own, and a gate inside would be rerouted too.
            holds_gate = any(step.owner in gate.owners and gate.kink == step.kink for gate in gates)
            if holds_gate or isinstance(trace.module(step.owner), nn.Sequential | nn.ModuleList):
                stuck.append(step.owner)
            else:
                calls[step.owner, *step.kink] = None

    plan, shared = Plan(), {"do": "activation", "new": new, "gradual": blends}
    for name, layer in layers.items():
        old = {"old": _KINKED_LAYERS[type(layer)], "slope": getattr(layer, "negative_slope", 0.0)}
        inplace = keeps_inplace and bool(getattr(layer, "inplace", False))
        plan.edits.append({**shared, "at": name, "is_call": False, **old, "inplace": inplace})
    plan.edits += [{**shared, "at": at, "is_call": True, "old": old, "slope": s} for at, old, s in calls]

    olds = " and ".join(dict.fromkeys(edit["old"] for edit in plan.edits))
    places = [_counted(len(layers), "layer")] if layers else []
    if callers := list(dict.fromkeys(name for name, _, _ in calls)):
        places.append(f"the function calls of {_counted(len(callers), 'module')} ({_named(callers)})")
    if places:
        when = f"It starts as exactly {olds}, and relaxes in training." if gradual else "It does so at once."
        plan.changed = [f"{new} replaces {olds} in {' and in '.join(places)}. {when}"]
    others = [step for step in trace.steps if step.function in OTHER_KINKS and not step.kink]
    other_names = " or ".join(dict.fromkeys(step.function for step in others))
    reasons = {
        "relu6(x + 3) there is a hard sigmoid": [step.owner for step in gates],
        "the function calls there cannot be rerouted. Make them layers": stuck,
        f"there is no rule for {other_names}": [step.owner for step in others],
    }
    plan.left = [
        f"The activation in {_named(names)} stays: {why}." for why, names in reasons.items() if names
    ]
    if not plan.edits and not plan.left:
        own = [
            s for s in trace.steps if not any(type(trace.module(o)) is OverlappingPatches for o in s.owners)
        ]
        smooth = " and ".join(dict.fromkeys(step.function for step in own if step.function in SMOOTH))
        found = f"has {smooth} already" if smooth else "calls no ReLU, ReLU6, leaky ReLU or hard swish"
        plan.left = [f"No activation was changed: the network {found}."]
    return plan


def _copy(model: Network) -> Network:
    try:
        return copy.deepcopy(model)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The network cannot be copied ({first_line(error)}). Remove what it holds besides its layers, "
            "such as a lock or the features of an earlier pass."
        ) from error


def _grown_features(before: Trace, after: Trace, plan: Plan) -> list[Edit]:
    """The edits that correct timm's `feature_info` where an output is now twice as large."""
    old, new = ({name: step.shape for step in t.steps for name in step.made_by} for t in (before, after))
    if any(edit["do"] == "unstride" for edit in plan.edits):  # One pixel can stay one, at half the stride.
        new |= {name: () for name, shape in old.items() if shape[2:] == (1, 1)}
    return [
        {"do": "halve_reduction", "at": entry["module"]}
        for entry in feature_entries(after.model)
        for name in {entry.get("module", ""), entry.get("module", "").replace(".", "_")}
        if name and name in old and old[name] != new.get(name, old[name])
    ]


def _attempt(before: Trace, plan: Plan, *, keeps_function: bool) -> Trace | str:
    """The trace of a copy with the plan's edits, or why the plan does not work."""
    model = apply_edits(_copy(before.model), plan.edits)
    try:
        after = Trace(model, before.images)
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError, IndexError) as error:
        return f"the network no longer ran ({first_line(error)})"
    # Only the last output must keep its shape: a backbone also returns the stem's, which may grow.
    if [output.shape for output in after.outputs][-1:] != [output.shape for output in before.outputs][-1:]:
        return "the network's output had another shape"
    if keeps_function and not same_outputs(before.outputs, after.outputs, 1e-3):
        return "the network gave other outputs"
    apply_edits(model, _grown_features(before, after, plan))
    return after


def _apply(
    before: Trace, plans: Iterable[Plan], name: str, report: RetrofitReport, *, keeps_function: bool
) -> Trace:
    """Take the first plan that works, note it in `report` under `name`, and return the new trace."""
    failure = "no way to apply it was found"
    for plan in plans:
        after = _attempt(before, plan, keeps_function=keeps_function) if plan.edits else before
        if isinstance(after, str):
            failure = f"with the change, {after}"
            continue
        if plan.changed:
            report.changed.setdefault(name, []).extend(plan.changed)
        if plan.left:
            report.left[name] = plan.left
        if plan.edits and not keeps_function:
            report.keeps_function = False
        return after
    report.left[name] = [f"The {name} step was left out: {failure}."]
    return before


def retrofit(
    module: Network,
    *,
    stem: bool = True,
    strides: bool = True,
    se_ratio: float | None = 4,
    activation: str | None = "silu",
    gradual: bool | None = None,
    input_size: int | Sequence[int] | None = None,
    verbose: bool = True,
) -> Network:
    """Copy a classifier, and apply the design principles of Peng et al. (2023) to the copy.

    The copy has the same class and weights. Its blocks are found by running it once, and each step is
    checked by running it again. Depths and widths stay; `robustify` designs a new network instead.

    Args:
        module: A network from torchvision or timm, or one of your own. It is left untouched.
        stem: Whether to postpone a pooling stem's downsampling to the first block, or to replace a patch
            stem with overlapping convolutions. **A new stem changes what the network computes.**
        strides: Whether the new stem instead downsamples less, where images of `input_size` would shrink to
            one pixel, as 32 px do in a ResNet for ImageNet. Each halving less takes four times the work.
        se_ratio: The reduction r of the squeeze and excitation (SE) that goes after the last 3×3
            convolution of each residual block. `None` adds none.
        activation: The name of what replaces ReLU, ReLU6, leaky ReLU and hard swish. `None` keeps them.
        gradual: Whether SE starts as the identity, and the activation as the old one, so that trained
            weights keep their function. Our training methods then relax the activation; in a loop of your
            own, call `relax`. `False` inserts the final layers at once, as for training from scratch.
            `None` starts gradually unless a trained network has a new last layer, and so nothing to keep.
        input_size: The images to run it on: one side, (height, width) or (channels, height, width). `None`
            takes the size that the network states, or else the first of the usual sizes at which it runs.
        verbose: Whether to print the report.

    Returns:
        The copy. Its attribute `retrofit_report` says what was changed, and what was not and why.

    Raises:
        InputError: If the network cannot be copied, or does not run on images of that size.

    Examples:
        >>> import timm, torch
        >>> from ra_blocks import retrofit
        >>> original, images = timm.create_model("resnet18").eval(), torch.rand(2, 3, 64, 64)
        >>> model = retrofit(original, stem=False, verbose=False)
        >>> torch.allclose(model(images), original(images), atol=1e-5)
        True
        >>> print(model.retrofit_report.changed["activation"][0])
        silu replaces relu in 17 layers. It starts as exactly relu, and relaxes in training.
    """
    check_bool("stem", stem)
    check_bool("strides", strides)
    if gradual is not None:
        check_bool("gradual", gradual)
    if se_ratio is not None:
        check_number("se_ratio (the reduction r, such as 4; None for no SE)", se_ratio, 1)
    if activation is not None:
        check_choice("activation", activation, ACTIVATIONS)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"retrofit takes a built torch.nn.Module, such as timm.create_model gives, not {module!r}."
        )
    whole = _copy(uncompiled(module))
    if type(whole) is TimmClassifier:  # timm's own network holds the edits, so that it can be exported.
        traced = trace(whole.network, input_size or (whole.in_chans, *whole.input_size))
    else:
        traced = trace(whole, input_size)

    # By default the layers are the same either way, so that weights load whatever the last layer is.
    blends = gradual is not False
    gradual = not has_new_classifier(whole) if gradual is None else gradual
    report = RetrofitReport(tuple(traced.images.shape[1:]))
    if stem:
        is_patched = Anatomy(traced).patch_size  # Patches have no halving to take out until they overlap.
        if is_patched or not (unstrided(traced.model) or (strides and _is_shrunk(traced))):
            plans = _stem_plans(Anatomy(traced), activation or "gelu")
            traced = _apply(traced, plans, "stem", report, keeps_function=False)
        while strides and _is_shrunk(traced) and "strides" not in report.left:
            traced = _apply(traced, [_stride_plan(Anatomy(traced))], "strides", report, keeps_function=False)
    if se_ratio is not None:
        plan = _gate_plan(Anatomy(traced), se_ratio, activation or "relu", identity=blends)
        traced = _apply(traced, [plan], "se", report, keeps_function=blends)
    if activation is not None:
        plans = _activation_plans(traced, activation, gradual=gradual, blends=blends)
        traced = _apply(traced, plans, "activation", report, keeps_function=gradual)
    if not gradual and relaxation(traced.model) is not None:
        relax(traced.model)

    if type(whole) is TimmClassifier:
        whole.network = traced.model
    else:
        whole = traced.model
    vars(whole)["retrofit_report"] = report
    if verbose:
        print(report)
    return cast(Network, whole)
