"""The script that test_distributed.py runs in each of its two processes."""

import copy
import importlib.util
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import triton_ops
from triton_ops.runtime.launch import Launch

from ..bounds import install_bounds_check
from ..cases import CASES, QUANTIZED_CASES
from ..compare import assert_all_close, compute_gradients, to_float64
from ..interpreter_caches import install_caches
from ..patching.test_patch import Mlp
from ..tiny_models import build_tiny_model, make_tokens

launch_shapes = []  # for each launch, the shapes of its full-size tensor arguments


def check_training_matches_single_process(wrap_model, rank):
    torch.manual_seed(0)
    reference_model = nn.Sequential(nn.LayerNorm(8), Mlp(), nn.RMSNorm(8), nn.Linear(8, 1))
    model = wrap_model(triton_ops.patch(copy.deepcopy(reference_model)))
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (reference_model, model)]
    launch_shapes.clear()
    for batch in torch.randn(3, 6, 8):
        for module, x, optimizer in zip(
            (reference_model, model), (batch, batch[rank::2]), optimizers, strict=True
        ):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
    assert len(launch_shapes) == 3 * 6
    for actual, expected in zip(model.parameters(), reference_model.parameters(), strict=True):
        torch.testing.assert_close(
            actual.full_tensor() if type(actual) is DTensor else actual, expected
        )


def shard_layers(model, mesh):
    for layer in (*model, model):
        fully_shard(layer, mesh=mesh)
    return model


def check_sharded_model_is_not_quantized(mesh):
    torch.manual_seed(0)
    model = triton_ops.fake_quantize_model(nn.Sequential(nn.Linear(8, 8)))
    unsharded, x = copy.deepcopy(model), torch.ones(2, 8)
    fully_shard(model, mesh=mesh)
    for _ in range(2):  # after a forward pass, the root's parameters stay gathered
        with pytest.raises(ValueError, match="is sharded; load the full state_dict"):
            triton_ops.quantize_model(model)
        output = model(x)
    assert torch.equal(output, triton_ops.quantize_model(unsharded)(x))


def replicate_tensors(tensors, mesh):
    return {name: distribute_tensor(t.detach(), mesh) for name, t in tensors.items()}


def check_placement(case, mesh, placement, n_rows, function=None):
    torch.manual_seed(0)
    tensors = case.make_tensors("cpu", (n_rows,), 7)
    dtensors = replicate_tensors(tensors, mesh)
    input_name = next(iter(tensors))
    if placement.is_partial():
        dtensors[input_name] = DTensor.from_local(
            tensors[input_name].detach() / 2, mesh, [placement]
        )
    else:
        dtensors[input_name] = dtensors[input_name].redistribute(mesh, [placement])
    dtensors = {name: t.detach().requires_grad_() for name, t in dtensors.items()}
    frozen_weights = replicate_tensors(case.make_frozen_weights(tensors), mesh)
    float64_tensors = to_float64(tensors)
    launch_shapes.clear()
    outputs = (function or case)(**dtensors, **frozen_weights)
    expected_outputs = case.run_oracle(**float64_tensors)

    is_activation = case.name in ("fused_bias_act", "gated_act")
    keeps_shard_dim = {
        0: is_activation or "norm" in case.name,
        1: is_activation and "P" not in case.axes[input_name],
    }
    if placement.is_shard() and keeps_shard_dim[placement.dim]:
        assert all(out.placements == (placement,) for out in outputs)
        local_input = dtensors[input_name].to_local()
        assert not local_input.numel() or local_input.shape in launch_shapes[0]
    full_outputs = [out.full_tensor() for out in outputs]
    assert_all_close(full_outputs, expected_outputs)
    actual_grads = compute_gradients(sum(out.sin().sum() for out in full_outputs), dtensors)
    expected_grads = compute_gradients(
        sum(out.sin().sum() for out in expected_outputs), float64_tensors
    )
    assert_all_close([gradient.full_tensor() for gradient in actual_grads], expected_grads)


def check_gradient_accumulation(case, mesh):
    tensors = case.make_tensors("cpu", (4,))
    dtensors = {
        name: distribute_tensor(t.detach(), mesh).requires_grad_() for name, t in tensors.items()
    }
    float64_tensors = to_float64(tensors)
    grad = distribute_tensor(ones := torch.ones(4, 24), mesh)
    for _ in range(3):
        case(**dtensors)[-1].backward(grad)
    (3 * case.run_oracle(**float64_tensors)[-1]).backward(ones.double())
    assert (grad.full_tensor() == 1).all()
    for name, float64_leaf in float64_tensors.items():
        assert float64_leaf.grad is None or torch.allclose(
            dtensors[name].grad.full_tensor().double(), float64_leaf.grad, atol=1e-5
        )


def check_dropout_masks_differ_only_between_shards(mesh, rank):
    for placement, seed, expect_equal in ((Shard(0), 0, False), (Replicate(), rank, True)):
        x = distribute_tensor(torch.ones(4, 64), mesh, [placement])
        torch.manual_seed(seed)
        local_output = triton_ops.add_rms_norm(x, None, 64, dropout_p=0.5)[1].to_local()
        distributed.all_gather(
            gathered := [torch.empty_like(local_output) for _ in range(2)], local_output
        )
        assert torch.equal(*gathered) == expect_equal


def check_language_model_gradients(mesh):
    """Each rank has the same batch, so every wrapper must give a single process's gradients."""
    torch.manual_seed(0)
    original = build_tiny_model("llama", num_hidden_layers=1, use_cache=False)
    ids = make_tokens(2, 4)
    original(ids, labels=ids).loss.backward()

    def shard(model, *children):
        for module in (*model.model.layers, *[getattr(model, name) for name in children], model):
            fully_shard(module, mesh=mesh)
        return model

    plan = {f"model.layers.0.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan["model.layers.0.self_attn.o_proj"] = RowwiseParallel()
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    # For each wrapper, whether the head's matmul is fused.
    wrappers = {
        nn.parallel.DistributedDataParallel: True,
        shard: True,
        lambda model: shard(model, "lm_head"): False,
        lambda model: parallelize_module(model, mesh, plan): False,
    }
    for wrap_model, drops_logits in wrappers.items():
        model = wrap_model(triton_ops.patch(copy.deepcopy(original), return_logits=False))
        output = model(ids, labels=ids)
        output.loss.backward()
        assert (output.logits is None) == drops_logits
        gradients = [p.grad for p in model.parameters()]
        gradients = [g.full_tensor() if isinstance(g, DTensor) else g for g in gradients]
        assert_all_close(gradients, [p.grad for p in original.parameters()])


def main(rank, store_path):
    original_interpret = Launch._interpret

    def interpret_and_log(launch, *pointers):
        launch_shapes.append([t.shape for t in pointers if torch.is_tensor(t)])
        original_interpret(launch, *pointers)

    Launch._interpret = interpret_and_log
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    check_dropout_masks_differ_only_between_shards(mesh, rank)
    check_training_matches_single_process(nn.parallel.DistributedDataParallel, rank)
    check_training_matches_single_process(lambda model: shard_layers(model, mesh), rank)
    check_sharded_model_is_not_quantized(mesh)
    if importlib.util.find_spec("transformers"):
        check_language_model_gradients(mesh)

    for name, case in CASES.items():
        print(name, flush=True)
        for placement in (Shard(0), Shard(1), Replicate(), Partial()):
            check_placement(case, mesh, placement, 5)
        check_placement(case, mesh, Shard(0), 1)  # one rank gets an empty shard
    for name, placement in (("rms_norm", Shard(0)), ("bias_gelu", Shard(1))):
        compiled = torch.compile(CASES[name].__call__, fullgraph=True, backend="aot_eager")
        check_placement(CASES[name], mesh, placement, 6, compiled)

    for case in (CASES["add_layer_norm"], CASES["relu_add"], QUANTIZED_CASES["fake_quantized"]):
        check_gradient_accumulation(case, mesh)

    for case in QUANTIZED_CASES.values():
        tensors = {name: t.detach() for name, t in case.make_tensors("cpu", (5,)).items()}
        dtensors = {name: distribute_tensor(t, mesh, [Shard(0)]) for name, t in tensors.items()}
        outputs = case(**dtensors, **replicate_tensors(case.make_frozen_weights(tensors), mesh))
        assert all(map(torch.equal, [out.full_tensor() for out in outputs], case(**tensors)))

    x, weight = torch.ones(4, 8), torch.ones(8, requires_grad=True)
    with pytest.raises(TypeError, match="weight must be a DTensor"):
        triton_ops.rms_norm(distribute_tensor(x, mesh), [8], weight)
    with pytest.raises(TypeError, match="weight is a DTensor"):
        triton_ops.rms_norm(x, [8], distribute_tensor(weight, mesh))
    with pytest.raises(RuntimeError, match="no_grad"):
        triton_ops.quantize(distribute_tensor(weight, mesh), triton_ops.Quant())
    distributed.destroy_process_group()
    print("finished")


if __name__ == "__main__":
    install_bounds_check(monkeypatch := pytest.MonkeyPatch())
    install_caches(monkeypatch)
    with triton_ops.backend("triton"):  # so that compiled calls also launch kernels
        main(int(sys.argv[1]), sys.argv[2])
