"""Sparse M-FAC's step beside reading its window twice, and AdaHessian's beside pytorch_optimizer's."""

import argparse
import warnings

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from memopt_core import AdaHessian, SparseMFAC, state_bytes
from shapes import random_parameters
from timing import interleaved, machine, print_ratios


def full_window(named: list[tuple[str, torch.Tensor]], m: int, backend: str) -> SparseMFAC:
    """Take one real step and fill the window with random rows, since the torch back end would take an hour."""
    optimizer = SparseMFAC(named, lr=1e-9, m=m, backend=backend)
    optimizer.step()
    optimizer.param_groups[0]["shared"]["step"] = m
    for state in optimizer.state.values():
        state["window_values"].normal_(std=1e-3)
        offsets = state["window_offsets"].view(-1, 41)
        offsets.random_(99).add_(torch.arange(0, 41 * 99, 99, device=offsets.device))
    return optimizer


def measure_mfac(args: argparse.Namespace) -> None:
    named = random_parameters({f"{layer}.weight": (1024, 976) for layer in range(10)}, args.device)
    print(f"Sparse M-FAC: {sum(param.numel() for _, param in named):,} weights, m={args.m}, density 1%")
    optimizers = {backend: full_window(named, args.m, backend) for backend in ("auto", "torch")}
    states = optimizers["auto"].state.values()
    window = [state[name].view(torch.float32) for state in states for name in ("window_values", "window_offsets")]
    steps = {"reading twice": lambda: [part.amax() for part in window * 2]}
    steps |= {f"backend={backend}": optimizer.step for backend, optimizer in optimizers.items()}
    print_ratios(interleaved(steps, args.rounds, args.device, warm_up=1), "reading twice")


def measure_adahessian(args: argparse.Namespace) -> None:
    import pytorch_optimizer

    warnings.filterwarnings("ignore", "Using backward")
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 3, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=2048, tie_word_embeddings=True, attn_implementation="eager", **sizes)
    our_model, their_model = (LlamaForCausalLM(config).to(args.device) for _ in range(2))
    ours = AdaHessian(our_model.parameters(), lr=1e-5, block_length=32, eps=1e-4)
    theirs = pytorch_optimizer.AdaHessian(their_model.parameters(), lr=1e-5, eps=1e-4)
    ids = torch.randint(2048, (2, 64), device=args.device)

    def our_step() -> None:
        ours.backward(our_model(input_ids=ids, labels=ids).loss)
        ours.step()
        ours.zero_grad()

    def their_step() -> None:
        their_model(input_ids=ids, labels=ids).loss.backward(create_graph=True)
        theirs.step()
        theirs.zero_grad()

    weights = our_model.num_parameters()
    print(f"AdaHessian: a whole step of a Llama with {weights:,} weights on {ids.numel()} tokens")
    print_ratios(
        interleaved({"pytorch_optimizer": their_step, "memopt": our_step}, args.rounds, args.device),
        "pytorch_optimizer",
    )
    print(f"State per weight: {state_bytes(ours) / weights:.2f} bytes, against {state_bytes(theirs) / weights:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["sparse_mfac", "adahessian"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--m", type=int, default=256)
    args = parser.parse_args()
    print(machine(args.device))
    (measure_mfac if args.method == "sparse_mfac" else measure_adahessian)(args)


if __name__ == "__main__":
    main()
