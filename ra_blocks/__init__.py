"""Blocks, networks, attacks and evaluation for adversarially robust image classifiers.

Importing this package registers its networks with timm.
"""

from ra_blocks.attacks.classifier import Classifier
from ra_blocks.core.devices import keep_freed_memory
from ra_blocks.core.errors import InputError
from ra_blocks.design.allocator import allocate
from ra_blocks.design.principles import roadmap, robustify
from ra_blocks.design.retrofit import RetrofitReport, retrofit
from ra_blocks.evaluation.evaluate import evaluate
from ra_blocks.evaluation.latency import Latency, measure_latency
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.suite import Suite
from ra_blocks.evaluation.suites import register_suite
from ra_blocks.layers.activations import PSiLU, PSSiLU, register_activation
from ra_blocks.layers.blocks import BasicBlock, Bottleneck, InvertedBlock, PostActivationBlock, RobustResBlock
from ra_blocks.layers.normalization import Normalize, register_norm_layer
from ra_blocks.layers.squeeze_excite import SqueezeExcite
from ra_blocks.layers.stems import ConvStem, PatchifyStem, PostponedStem
from ra_blocks.models import timm_registry as _registry
from ra_blocks.models.cost import Cost, cost
from ra_blocks.models.edits import relax
from ra_blocks.models.fine_tuning import start_from
from ra_blocks.models.loading import load_model
from ra_blocks.models.nares import nares_spec
from ra_blocks.models.network import RaNet
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import NetworkSpec, register_block, register_stem, wd_ratio
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.models.timm_registry import register_spec
from ra_blocks.records.export import export_model
from ra_blocks.report import Comparison, compare, paper_table, report_figures, write_report
from ra_blocks.report.curves import plot_curves
from ra_blocks.report.images import plot_attack, plot_gradients, plot_loss_surface
from ra_blocks.report.plots import Plot

__all__ = [
    "BasicBlock",
    "Bottleneck",
    "Classifier",
    "Comparison",
    "ConvStem",
    "Cost",
    "InputError",
    "InvertedBlock",
    "Latency",
    "NetworkSpec",
    "Normalize",
    "PSSiLU",
    "PSiLU",
    "PatchifyStem",
    "Plot",
    "PostActivationBlock",
    "PostponedStem",
    "RaNet",
    "Result",
    "RetrofitReport",
    "RobustResBlock",
    "SqueezeExcite",
    "Suite",
    "TimmClassifier",
    "allocate",
    "compare",
    "cost",
    "evaluate",
    "export_model",
    "get_spec",
    "keep_freed_memory",
    "load_model",
    "measure_latency",
    "nares_spec",
    "paper_table",
    "plot_attack",
    "plot_curves",
    "plot_gradients",
    "plot_loss_surface",
    "register_activation",
    "register_block",
    "register_norm_layer",
    "register_spec",
    "register_stem",
    "register_suite",
    "relax",
    "report_figures",
    "retrofit",
    "roadmap",
    "robustify",
    "start_from",
    "wd_ratio",
    "write_report",
]

_registry.register_presets()
