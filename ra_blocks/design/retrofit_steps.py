"""Where each principle can go into a traced network, as edits, and where it cannot."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from timm.layers import HardSwish
from torch import nn

from ra_blocks.core.arguments import some_of
from ra_blocks.layers.squeeze_excite import hidden_width
from ra_blocks.layers.stems import OverlappingPatches
from ra_blocks.models.anatomy import OTHER_KINKS, SMOOTH, Anatomy, Residual
from ra_blocks.models.edits import Edit
from ra_blocks.models.tracing import Step, Trace

_KINKED_LAYERS = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.Hardswish: "hardswish",
    HardSwish: "hardswish",
}
_SHORTCUT_NAMES = ("downsample", "shortcut", "skip", "projection")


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


def stem_plans(anatomy: Anatomy, activation: str) -> Iterator[Plan]:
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


def gate_plan(anatomy: Anatomy, ratio: float, activation: str, *, identity: bool) -> Plan:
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


def activation_plans(trace: Trace, new: str, *, gradual: bool) -> Iterator[Plan]:
    """A plan whose layers leave their input alone, and then one for a network that needs them in place."""
    for keeps_inplace in (False, True):
        yield _activation_plan(trace, new, gradual, keeps_inplace)


def _activation_plan(trace: Trace, new: str, gradual: bool, keeps_inplace: bool) -> Plan:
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

    plan, shared = Plan(), {"do": "activation", "new": new, "gradual": gradual}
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
