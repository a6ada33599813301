"""Applying a LoRA to a MODEL: beside the weights of our network, or merged into those of any other.

Merging uses patches of our own. ComfyUI's readers would give another result than our model does: they norm a
DoRA's rows before the update and not after, and replace a weight whatever the strength.
"""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.lora
import folder_paths
from comfy.patcher_extension import PatcherInjection
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor, nn

from ...h3.base.reporting import H3Error, Note
from ...h3.diffusion.grids import describe_grid
from ...h3.diffusion.schedule import Recipe, Shifts, shifted
from ...h3.diffusion.solvers import EULER, RENOISE
from ...h3.pipeline.remake.record import lora_entry
from ...h3.weights.lora.adapter import Adapter, StoredUpdate, Update, comfy_tensors
from ...h3.weights.lora.patch import HEAD_OUTPUTS
from ...h3.weights.lora.patched import forget_norms
from ...h3.weights.lora.pruned import fitted
from ...h3.weights.lora.stack import Base, Lora, LoraChoice, fit_lora
from ...h3.weights.lora.turbo import disagreement, release_of, turbo_of
from ...h3.weights.tensor_files import open_file
from . import model_facts as facts
from .identity import LORA_INJECTION, adapters_of
from .network import Hosted
from .protocol import set_shifts

# For each of our networks, the patches that the host had merged in when its DoRAs took their norms.
_merged: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def lora_names() -> list[str]:
    return folder_paths.get_filename_list("loras")


def find_lora(name: str, input_name: str) -> Path:
    """Finds a LoRA's path by its name, with either slash. Only listed names count, so none leads outside."""
    listed = {entry.replace("\\", "/"): entry for entry in lora_names()}.get(name.replace("\\", "/"))
    path = None if listed is None else folder_paths.get_full_path("loras", listed)
    if path is None:
        raise H3Error(
            f"{input_name} is {name!r}, which is not in ComfyUI's loras folder. Pick a file from the list."
        )
    return Path(path)


def apply_lora(model: Any, choice: LoraChoice) -> tuple[Any, list[str]]:
    """Returns a clone of a MODEL with a LoRA applied, and the notes for the user."""
    facts.check_is_h3(model)
    dit = model.model.diffusion_model
    lora = fit_lora(choice, Base.of(dit))
    heads = lora.heads_after(model.get_attachment(facts.LORA_HEADS) or lora.base.heads)
    if heads > 1 and not isinstance(dit, Hosted) and not facts.host_takes_heads():
        raise H3Error(
            f"{choice.name} has {heads} per-step heads, which this ComfyUI's own H3 model cannot run. "
            "Load the model with H3 Loader, or update ComfyUI."
        )
    if lora.new_gates and not isinstance(dit, Hosted):
        raise H3Error(
            f"{choice.name} brings FastH3's gates, for which this loader's model has no place. Load the "
            "model with H3 Loader, or use the dense FastH3 LoRA."
        )
    earlier = facts.recipe_of(model)
    if lora.turbo is not None:
        lora.turbo.check_over(earlier)
    patched, notes = model.clone(), [*lora.notes(), *lora.partition_notes(facts.partition_of(model))]
    patched.set_attachments(facts.LORA_HEADS, heads)
    if lora.new_gates:
        patched.set_attachments(facts.LORA_GATES, True)
    if lora.applied and isinstance(dit, Hosted):
        patched.set_injections(LORA_INJECTION, [_Injection((*adapters_of(model), lora.load()))])
    elif lora.applied:
        notes += _merge(patched, lora)
    patched.set_attachments(facts.LORA_NAMES, (*facts.loras_of(model), [choice.name, choice.strength]))
    records = model.get_attachment(facts.LORA_RECORDS) or ()
    patched.set_attachments(facts.LORA_RECORDS, (*records, lora_entry(choice)))
    if lora.turbo is not None:
        notes += _set_recipe(patched, choice.name, lora.turbo, earlier)
    return patched, notes


def recipe_with(model: Any, stock_loras: Iterable[str], note: Note) -> Recipe:
    """Returns a MODEL's default sampling settings, counting LoRAs from ComfyUI's loaders, which set none."""
    recipe = facts.recipe_of(model)
    for name in stock_loras:
        found = _recipe_of_file(name)
        if found is None:
            continue
        found.check_over(recipe)
        if model.get_attachment(facts.RECIPE) is None:
            note(f"{Path(name).name}, from Load LoRA, is {found.name}, made for {found} at strength 1.")
            has_own_shifts = "model_sampling" in model.object_patches
            recipe = replace(found, shifts=facts.shifts_of(model)) if has_own_shifts else found
    return recipe


def _recipe_of_file(name: str) -> Recipe | None:
    with suppress(H3Error):  # ComfyUI reads files that we do not
        files = open_file(find_lora(name, "lora_name"))
        return turbo_of(files, release_of(files))
    return None


class _Injection(PatcherInjection):
    """A ComfyUI injection that carries a MODEL's whole stack of LoRAs."""

    def __init__(self, adapters: tuple[Adapter, ...]) -> None:
        super().__init__(inject=_follow_running_model, eject=lambda patcher: None)
        self.adapters = adapters


def _follow_running_model(patcher: Any) -> None:
    """Makes the network, which all clones share, take its LoRAs from whichever clone is sampling.

    Injecting and ejecting cannot be trusted to say that. A clone inherits `is_injected`, and then injects
    when it is merely patched, and ejects when it is collected, whichever MODEL is loaded.
    """
    shared, injector = weakref.proxy(patcher.model), weakref.ref(patcher)

    def running_adapters() -> tuple[Adapter, ...]:
        running, last, dit = shared.current_patcher, injector(), shared.diffusion_model
        if running is None and last is not None and last.is_injected:
            running = last
        is_patched = running is not None and (running.patches or running.weight_wrapper_patches)
        merged = running.patches_uuid if is_patched else None
        if _merged.setdefault(dit, merged) != merged:
            _merged[dit] = merged
            forget_norms(dit)
        return adapters_of(running)

    shared.diffusion_model.adapters = running_adapters


def _merge(model: Any, lora: Lora) -> list[str]:
    dit, adapter, name = model.model.diffusion_model, dict(lora.load()), lora.choice.name
    errors = []
    for layer in lora.by_time:
        update = adapter[layer]
        assert isinstance(update, Update)
        adapter[layer], error = fitted(update, dit.adaln_t_table)
        errors.append(error)

    patches = host_patches(adapter, dit)
    if refused := patches.keys() - model.add_patches(patches):
        raise H3Error(f"{name} changes {min(refused)}, which this model lacks. Load the model with H3 Loader.")

    notes = []
    if errors:
        notes.append(
            f"{name}: its AdaLN modules were fitted to this model's time table, and are up to "
            f"{max(errors):.2%} off. H3 Loader's model takes them exactly."
        )
    if quantised := sum(_is_requantised(dit.get_submodule(layer)) for layer in adapter):
        notes.append(
            f"{name}: ComfyUI requantises {quantised} layers after merging it, which can round part of it "
            "away. H3 Loader's model takes it exactly."
        )
    if any(layer.endswith(("q_norm", "k_norm")) for layer in adapter):  # the stock network reads them unpatched
        notes.append(
            f"{name}: ComfyUI can leave out its changes to the norms of Q and K when it offloads them. "
            "H3 Loader's model always takes them."
        )
    return notes


def _is_requantised(layer: Any) -> bool:
    dtype = getattr(layer.weight, "dtype", None)
    is_float8 = dtype is not None and dtype.is_floating_point and dtype.itemsize == 1
    return is_float8 or getattr(layer, "quant_format", None) is not None


class _WeightPatch(WeightAdapterBase):
    name = "h3pack"

    def __init__(self, loaded_keys: set[str], weights: tuple[Any, tuple[int, ...] | None]) -> None:
        """Stores a `Patch` or a `StoredUpdate`, with any new shape. ComfyUI copies it by these arguments."""
        self.loaded_keys, self.weights = loaded_keys, weights

    def calculate_shape(self, key: str) -> tuple[int, ...] | None:
        return self.weights[1]

    def calculate_weight(self, weight: Tensor, key: str, strength: float, *_: Any, **__: Any) -> Tensor:
        return self.weights[0].times(strength).merge_into(weight)


class _BiasPatch(_WeightPatch):
    def calculate_weight(self, weight: Tensor, key: str, strength: float, *_: Any, **__: Any) -> Tensor:
        patched = self.weights[0].times(strength).bias_after(weight.float())
        # In place where it fits, as ComfyUI's own patches do.
        return weight.copy_(patched) if weight.shape == patched.shape else patched.to(weight.dtype)


def host_patches(adapter: Adapter, dit: nn.Module) -> dict[str, Any]:
    """Converts a LoRA to ComfyUI's patches, by the key of each weight or bias.

    ComfyUI's own LoRA loader would skip an output head that has grown per step.
    """
    plain, patches = {}, {}
    for layer, change in adapter.items():
        if isinstance(change, StoredUpdate):
            patches[f"diffusion_model.{layer}.weight"] = _WeightPatch(set(), (change, None))
            continue
        if isinstance(change, Update) and layer not in HEAD_OUTPUTS:
            plain[layer] = change
            continue
        patch = change.as_patch() if isinstance(change, Update) else change
        rows = patch.parts[0].reach
        grows = rows > HEAD_OUTPUTS.get(layer, rows)
        shape = (rows, dit.get_parameter(f"{layer}.weight").shape[1]) if grows else None
        patches[f"diffusion_model.{layer}.weight"] = _WeightPatch(set(), (patch, shape))
        if grows or any(part.bias is not None for part in patch.parts):
            patches[f"diffusion_model.{layer}.bias"] = _BiasPatch(set(), (patch, shape and shape[:1]))
    keys = {f"diffusion_model.{layer}": f"diffusion_model.{layer}.weight" for layer in plain}
    return comfy.lora.load_lora(comfy_tensors(plain), keys) | patches


def _set_recipe(model: Any, name: str, recipe: Recipe, earlier: Recipe) -> list[str]:
    """Sets a few-step LoRA's recipe on a MODEL, and returns notes on what it replaces and what it needs."""
    notes = []
    if model.get_attachment(facts.RECIPE) is not None:
        notes = disagreement(name, recipe, earlier)
    elif earlier.shifts not in (Shifts(), recipe.shifts):
        notes = [f"{name} replaces the model's shifts of {earlier.shifts}. Set yours after it."]
    set_shifts(model, recipe.shifts)
    model.set_attachments(facts.RECIPE, recipe)
    return notes + _for_stock_samplers(recipe)


def _for_stock_samplers(recipe: Recipe) -> list[str]:
    """Returns a note if ComfyUI's own samplers need more than a recipe's steps and shifts."""
    if recipe.grid is None and recipe.solver == EULER:
        return []
    sampler = "lcm" if recipe.solver == RENOISE else EULER
    schedule = f"{recipe.steps} steps of the simple scheduler"
    if recipe.grid is not None:
        schedule = (
            f"ManualSigmas {describe_grid([shifted(level, recipe.shifts.video) for level in recipe.grid])}"
        )
    return [
        f"H3 Sampler follows {recipe.name} by itself. ComfyUI's own samplers get only its shifts: give them "
        f"{sampler}, cfg 1 and {schedule}."
    ]
