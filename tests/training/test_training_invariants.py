"""What must hold in FlowGRPO whatever the weights, and that it learns."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Condition, Latents
from comfyui_h3.h3.diffusion.packing import condition_rows
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.diffusion.solvers import Move, euler
from comfyui_h3.h3.pipeline.store import Store
from comfyui_h3.h3.training import policy as policy_module
from comfyui_h3.h3.training.checkpoint import Learner
from comfyui_h3.h3.training.grpo.iteration import Trainer, roll_out
from comfyui_h3.h3.training.grpo.objective import Explorer, clipped_loss, cps, group_advantages, sde
from comfyui_h3.h3.training.networks import Networks
from comfyui_h3.h3.training.plan import plan_iteration, shuffled_rows
from comfyui_h3.h3.training.policy import Policy
from comfyui_h3.h3.training.run_folder import RewardFolder
from comfyui_h3.h3.training.settings import RewardSettings
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.lora.stack import LoraChoice
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.h3.weights.residency import streamed_layers
from comfyui_h3.harness import training as benchmark
from comfyui_h3.harness import training_memory
from support import loras, model_files, networks
from support.compare import assert_matches, distance
from support.loras import noise
from support.model_files import single_file_tensors
from support.networks import CPU
from support.reference import peft_velocity
from support.samplers import run_sampler

SHAPE = ClipShape(Canvas(64, 32), 5)
SETTINGS = RewardSettings(groups=2, group_size=2, steps=4, window=2, rank=4, learning_rate=1e-2, kl_weight=1e-3)
SIGMAS = [1.0, 0.9, 0.6, 0.0]
CONDITIONS = [
    Condition(noise("keyframe", 1, 24, 1, 2, 4), frame=0),
    Condition(noise("reference", 1, 24, 2, 2, 2), noise("its sound", 1, 32, 2, 3)),
]


@pytest.fixture(scope="module")
def dit(tiny):
    return networks.dit(tiny)


def trainer_of(dit, is_trained=False, offload=False, **changes):
    settings = replace(SETTINGS, **changes)
    learner = Learner(dit, settings, CPU)
    for name, update in learner.adapter.items() if is_trained else ():
        update.up.detach().copy_(noise(name, *update.up.shape) / 20)
    policy = Policy(dit, learner.adapter, SamplerSettings(settings.steps), CPU, offload=offload)
    prompt = policy.prompt(loras.inputs(dit.config.text_dim)[1], CONDITIONS, SHAPE)
    return Trainer(policy, learner, settings, lambda row: prompt, benchmark.latent_scores)


def rollouts_of(trainer, picked=(0,), window=range(1, 3)):
    plans = [replace(plan, window=window) for plan in plan_iteration(trainer.settings, 1, rows=3)]
    return list(roll_out(trainer.policy, trainer.settings, [plans[i] for i in picked], trainer.prompt_of))


def gradient_of(trainer):
    gradient = torch.cat([weight.grad.flatten() for weight in trainer.learner.weights.values()])
    for weight in trainer.learner.weights.values():
        weight.grad.zero_()
    return gradient


def true_move(step, sigmas=SIGMAS):
    """With the velocity of a model that knows the clip."""
    clean, drawn = noise("clean", 100_000), noise("drawn", 100_000)
    return Move("video", sigmas, step, torch.lerp(clean, drawn, sigmas[step]), clean - drawn, ()), clean


@pytest.mark.parametrize("kind", [cps, sde])
@pytest.mark.parametrize("step", [0, 1])
def test_no_noise_is_euler(kind, step):
    move, _ = true_move(step)
    assert kind(move, 0).spread == 0
    assert_matches(kind(move, 0).mean, euler(move)[0], 1e-6, control=kind(move, 0.5).mean)


def test_cps_keeps_the_noise_level_and_sde_does_not():
    move, clean = true_move(1)

    def level(kind):
        return (Explorer(kind, 0.8, range(3), seed=0)(move)[0] - (1 - SIGMAS[2]) * clean).std().item()

    assert level("cps") == pytest.approx(SIGMAS[2], rel=0.01)
    assert level("sde") > 1.5 * SIGMAS[2]


def test_sde_keeps_the_marginals_of_a_gaussian_and_its_log_prob_is_the_normals():
    """For data from N(0, 1) the true velocity is known, and the variance at σ is (1 − σ)² + σ²."""
    sigmas, x = torch.linspace(1, 0, 101).tolist(), noise("x", 20_000)
    explorer = Explorer("sde", 0.7, range(100), seed=0)
    for step, sigma in enumerate(sigmas[:50]):
        move = Move("video", sigmas, step, x, (1 - 2 * sigma) / ((1 - sigma) ** 2 + sigma**2) * x, ())
        x, _ = explorer(move)
    assert x.var().item() == pytest.approx(0.5, rel=0.04)
    assert torch.corrcoef(torch.stack([x, noise("x", 20_000)]))[0, 1] < 0.6  # Euler would leave 1
    normal = torch.distributions.Normal(*sde(move, 0.7)[:2])
    assert explorer.trajectory[49][0].log_prob.item() == pytest.approx(normal.log_prob(x).mean().item(), 1e-5)


def test_a_rollout_without_a_window_is_the_clip_that_generation_makes(dit):
    trainer = trainer_of(dit)
    (plain,), (noisy,) = rollouts_of(trainer, window=range(0)), rollouts_of(trainer)

    def make_predict(noised, schedule):
        return partial(dit, text=plain.prompt.text, conditions=noised, runtime=loras.Runtime())

    with torch.no_grad():
        expected = run_sampler(
            SamplerSettings(4, seed=plain.plan.start_seed), Latents.empty(SHAPE), CONDITIONS, make_predict
        )
    assert_matches(plain.latents, expected, 1e-5, control=noisy.latents)


@pytest.mark.parametrize("kind", ["cps", "sde"])
def test_replay_gives_a_ratio_of_exactly_one_until_an_update(dit, kind):
    trainer = trainer_of(dit, is_trained=True, noise=kind)
    (rollout,) = rollouts_of(trainer, window=range(2))
    assert [step.log_ratio for step in trainer.add_gradient(rollout, 1, 1)] == [0, 0]
    trainer.learner.step()
    assert sum(step.log_ratio for step in trainer.add_gradient(rollout, 1, 1)) != 0


@pytest.mark.parametrize("advantage", [1, -1])
def test_an_update_makes_a_good_clip_likelier_and_a_bad_one_less_so(dit, advantage):
    trainer = trainer_of(dit, learning_rate=1e-4)
    (rollout,) = rollouts_of(trainer)
    trainer.add_gradient(rollout, advantage, 1)
    trainer.learner.step()
    assert advantage * sum(step.log_ratio for step in trainer.add_gradient(rollout, 0, 1)) > 1e-5


def test_condition_rows_never_change_and_their_outputs_get_no_gradient(dit, request):
    trainer, seen, gradients = trainer_of(dit), [], []

    def record(_, inputs):
        seen.append([t.clone() for c in inputs[3] for t in (c.video, c.audio) if t is not None])

    def watch(_, inputs):
        if inputs[0].requires_grad:
            inputs[0].register_hook(gradients.append)

    request.addfinalizer(dit.register_forward_pre_hook(record).remove)
    request.addfinalizer(dit.final_layer.register_forward_pre_hook(watch).remove)
    trainer.add_gradient(rollouts_of(trainer, (0, 1))[1], 1, 1)
    assert len(seen) == 4 + 3 + 2 * 2 and all(distance(conditions, seen[0]) == 0 for conditions in seen)
    assert 0 < distance(seen[0][0], CONDITIONS[0].video) < 0.01  # noised once
    assert len(gradients) == 2
    for gradient in gradients:
        assert len(gradient) == 7 + condition_rows(CONDITIONS) + SHAPE.rows
        assert not gradient[: -SHAPE.rows].any() and gradient[-SHAPE.rows :].any(dim=1).all()


def test_advantages_sum_to_zero_in_each_group_and_share_one_scale():
    advantages = group_advantages([1, 3, 10, 16], 2)
    spread = math.sqrt(35.25) + 1e-4
    assert advantages == pytest.approx([-1 / spread, 1 / spread, -3 / spread, 3 / spread])
    assert torch.tensor(group_advantages(noise("scores", 24).tolist(), 8)).view(3, 8).sum(1).abs().max() < 1e-6
    assert group_advantages([2.0] * 4, 2) == [0] * 4
    assert max(group_advantages([1.0] + [0.0] * 63, 64)) == 5
    with pytest.raises(H3Error, match=r"group size.* is 1: use 2"):
        RewardSettings(group_size=1)


@pytest.mark.parametrize(
    ("log_ratio", "advantage", "slope"), [(0, 2, -2), (0.5, 2, 0), (-0.5, -2, 0), (0.5, -2, 2 * math.exp(0.5))]
)
def test_the_loss_stops_pushing_only_past_the_clip_range(log_ratio, advantage, slope):
    x = torch.tensor(float(log_ratio), requires_grad=True)
    clipped_loss(x, advantage, 0.1).backward()
    assert x.grad.item() == pytest.approx(slope)


def test_a_fresh_lora_has_no_kl_and_the_kl_pulls_a_trained_one_back(dit):
    fresh, trained = trainer_of(dit), trainer_of(dit, is_trained=True, learning_rate=1e-3)
    assert [step.kl for step in fresh.add_gradient(*rollouts_of(fresh), 1, 1)] == [0, 0]
    (rollout,) = rollouts_of(trained)
    before = sum(step.kl for step in trained.add_gradient(rollout, 0, 1))
    trained.learner.step()
    assert 0 < sum(step.kl for step in trained.add_gradient(rollout, 0, 1)) < 0.95 * before


def test_any_split_of_the_rollouts_gives_the_same_clips_and_gradient(dit):
    trainer, advantages = trainer_of(dit, is_trained=True, kl_weight=0), [1, -1, 0.5, -0.5]

    def share(picked):
        rollouts = rollouts_of(trainer, picked)
        for rollout in rollouts:
            trainer.add_gradient(rollout, advantages[rollout.plan.index], 1 / 4)
        return {rollout.plan.index: rollout.latents for rollout in rollouts}, gradient_of(trainer)

    (clips, whole), (odd_clips, odd), (even_clips, even) = map(share, ((0, 1, 2, 3), (3, 1), (2, 0)))
    for index, clip in (odd_clips | even_clips).items():
        assert_matches(clip, clips[index], 0, control=clips[index ^ 1])
        assert distance(clip, clips[index ^ 1]) > 0.1
    assert_matches(odd + even, whole, 1e-6, control=odd)


def test_the_plan_visits_every_row_and_never_windows_the_last_step():
    settings = RewardSettings(groups=2, group_size=2, steps=5, window=2)
    iterations = [plan_iteration(settings, iteration, rows=5) for iteration in range(1, 31)]
    assert {plans[0].window for plans in iterations} == {range(0, 2), range(1, 3), range(2, 4)}
    assert len({plan.seed for plans in iterations for plan in plans}) == 120
    assert len({plan.start_seed for plans in iterations for plan in plans}) == 60
    rows = shuffled_rows(settings.seed, range(1, 31), settings.groups, 5)
    assert rows == [plan.row for plans in iterations for plan in plans[::2]]
    passes = [tuple(rows[start : start + 5]) for start in range(0, 60, 5)]
    assert all(sorted(one) == [0, 1, 2, 3, 4] for one in passes) and len(set(passes)) > 1


@pytest.mark.parametrize("offload", [False, True])
def test_recomputing_the_blocks_changes_no_gradient(dit, monkeypatch, offload):
    trainer = trainer_of(dit, is_trained=True, offload=offload)
    first, second = rollouts_of(trainer, (0, 1))

    def gradient(rollout):
        trainer.add_gradient(rollout, 1, 1)
        return gradient_of(trainer)

    ours, control = gradient(first), gradient(second)
    monkeypatch.setattr(policy_module, "_recomputed", lambda blocks, offload: blocks)
    assert_matches(ours, gradient(first), 1e-7, control)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_pruned_int8_base_gives_the_gradient_of_its_dequantised_weights(tiny, tmp_path, is_streamed):
    model_files.save_file(
        single_file_tensors(CheckpointFolder(tiny).dit()), path := tmp_path / "dit.safetensors", {"a": ""}
    )
    part = open_dit(model_files.rewrite(path, path, model_files.pruned, model_files.int8))
    quantised = part.load(
        CPU, torch.float32, streamed=streamed_layers(part, torch.float32, 0) if is_streamed else ()
    )
    plain = part.build(torch.float32).requires_grad_(False)
    plain.load_state_dict({name: part.weights.plain(name).float() for name in plain.state_dict()}, assign=True)

    def gradient(base, index):
        trainer = trainer_of(base, is_trained=True)
        assert not any(step.log_ratio for step in trainer.add_gradient(*rollouts_of(trainer, [index]), 1, 1))
        return gradient_of(trainer)

    assert part.weights.formats
    assert_matches(gradient(quantised, 0), gradient(plain, 0), 1e-5, control=gradient(quantised, 1))


def test_bfloat16_replays_exactly_and_keeps_the_lora_and_trajectory_in_float32(tiny):
    trainer = trainer_of(networks.dit(tiny, torch.bfloat16), is_trained=True)
    outcome = trainer.iterate(plan_iteration(trainer.settings, 1, rows=1))
    assert outcome.metrics["replay_error"] == 0 < outcome.metrics["gradient_norm"]
    kept = [
        tensor for jumps in rollouts_of(trainer)[0].trajectory.values() for jump in jumps for tensor in jump
    ]
    assert {tensor.dtype for tensor in (*kept, *trainer.learner.state().values())} == {torch.float32}


def test_a_broken_gradient_is_never_applied(dit):
    learner = trainer_of(dit).learner
    before = [tensor.clone() for tensor in learner.state().values()]
    next(iter(learner.weights.values())).grad[0, 0] = math.nan
    with pytest.raises(H3Error, match="NaN"):
        learner.step()
    assert distance(list(learner.state().values()), before) == 0


def test_the_room_left_for_a_replay_covers_it_at_production_width():
    shape = training_memory.SHAPES[1]
    assert 1 <= training_memory.reserved(shape, depth=3) / training_memory.replay_peak(shape, depth=3) < 1.25


@pytest.mark.slow
def test_a_latent_reward_rises_and_a_shuffled_one_does_not(tiny, tmp_path):
    parts, store = Networks.open(CheckpointFolder(tiny), False), Store(tmp_path, print)
    gain = partial(benchmark.gain, parts, benchmark.TINY, benchmark.latent_scores, store)
    assert gain().in_sd >= 5
    assert abs(gain(is_control=True).in_sd) < 2


def diffusers_velocity(folder, lora):
    from diffusers import MiniMaxH3Transformer3DModel

    return peft_velocity(MiniMaxH3Transformer3DModel.from_pretrained(folder / "transformer"), LoraChoice(lora))


def test_the_exported_lora_gives_the_policys_velocity_here_and_in_diffusers(dit, tiny, tmp_path):
    trainer, folder = trainer_of(dit), RewardFolder(tmp_path)
    metrics = trainer.iterate(plan_iteration(trainer.settings, 1, rows=1)).metrics
    folder.publish(trainer.learner.adapter, [metrics], keep_every=0)
    velocity = partial(
        trainer.policy.velocity, loras.inputs(32)[0], loras.SIGMAS, trainer.prompt_of(0).text, []
    )
    for applied in loras.velocity(dit, folder.lora), diffusers_velocity(tiny, folder.lora):
        assert_matches(velocity(), applied, 1e-4, control=velocity(with_lora=False))
