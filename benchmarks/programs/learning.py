"""e3nn, PyG, and transformers' models with random weights and eager attention.

On a GPU each model has the widths and the type of a published one, and only a few of its layers.
"""

import torch

_WORDS = 8000


def _model(name, device, dtype=torch.float32, task="CausalLM", **sizes):
    import transformers

    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(name, vocab_size=_WORDS, **sizes)
    kind = getattr(transformers, f"AutoModelFor{task}")
    with torch.device(device):
        return kind.from_config(config, attn_implementation="eager", dtype=dtype).to(device).eval()


def _tokens(shape, device):
    return torch.randint(5, _WORDS, shape, generator=torch.Generator().manual_seed(0)).to(device)


def _llama(device):
    width, inner, heads, dtype = {
        "cpu": (512, 1408, 8, torch.float32),
        "cuda": (2048, 8192, 32, torch.bfloat16),
    }[device]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return _model("llama", device, dtype, **sizes)


def _training(model, tokens):
    def step():
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        return model.get_input_embeddings().weight.grad.sum(0)

    return step


def _generation(model, prompts, count):
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    # In bfloat16 the likeliest tokens tie, so two runs may part after the first.
    compared = -1 if model.dtype == torch.float32 else 0
    return lambda: model.generate(prompts, **options).logits[compared].to(model.dtype)


def llama_generation(device):
    shape, count = {"cpu": ((4, 64), 48), "cuda": ((16, 512), 32)}[device]
    return _generation(_llama(device), _tokens(shape, device), count)


def gpt2_generation(device):
    """Its layers call addmm."""
    model = _model("gpt2", device, n_embd=768, n_layer=4, n_head=12)
    return _generation(model, _tokens({"cpu": (8, 16), "cuda": (32, 256)}[device], device), 32)


def experts_training(device):
    """A step of a mixture of 64 experts."""
    width, inner, heads, length, dtype = {
        "cpu": (256, 256, 4, 128, torch.float32),
        "cuda": (2048, 768, 32, 1024, torch.bfloat16),
    }[device]
    sizes = {"hidden_size": width, "moe_intermediate_size": inner, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 2}
    model = _model("qwen3_moe", device, dtype, num_experts=64, num_experts_per_tok=4, **sizes)
    return _training(model, _tokens((4, length), device))


def llama_training(device):
    return _training(_llama(device), _tokens((4, {"cpu": 256, "cuda": 1024}[device]), device))


def xlnet_training(device):
    """Its attention is written with einsum."""
    width, inner, shape = {"cpu": (384, 1024, (4, 256)), "cuda": (1024, 4096, (8, 512))}[device]
    model = _model("xlnet", device, d_model=width, n_layer=3, n_head=width // 64, d_inner=inner)
    return _training(model, _tokens(shape, device))


def longformer_inference(device):
    """Its attention is an einsum over overlapping windows."""
    width, shape = {"cpu": (256, (1, 1024)), "cuda": (768, (4, 4096))}[device]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": width // 64, "max_position_embeddings": 4098}
    model, tokens = _model("longformer", device, task="MaskedLM", **sizes), _tokens(shape, device)
    return torch.no_grad()(lambda: model(tokens).logits[:, -1])


def tensor_products(device):
    """Forces from an equivariant tensor product with weights for each edge."""
    from e3nn import o3

    torch.manual_seed(0)
    n, count = {"cpu": (16, 2000), "cuda": (32, 50_000)}[device]
    features, harmonics = o3.Irreps(f"{n}x0e + {n}x1o + {n}x2e"), o3.Irreps.spherical_harmonics(2)
    product = o3.FullyConnectedTensorProduct(features, harmonics, features, shared_weights=False)
    product = product.to(device)
    x, weights, edges = (
        torch.randn(count, n, device=device) for n in (features.dim, product.weight_numel, 3)
    )
    edges.requires_grad_()

    def forces():
        y = o3.spherical_harmonics(harmonics, edges, normalize=True)
        return torch.autograd.grad(product(x, y, weights).square().sum(), edges)[0]

    return forces


def message_passing(device):
    """A step of three rounds of a molecular network, in which each edge has a matrix of 64×64."""
    from torch_geometric.nn import MLP, NNConv

    torch.manual_seed(0)
    atoms, bonds = {"cpu": (200, 2000), "cuda": (2300, 40_000)}[device]
    layer = NNConv(64, 64, MLP([5, 128, 64 * 64], norm=None), aggr="mean").to(device)
    x, features = torch.randn(atoms, 64, device=device), torch.randn(bonds, 5, device=device)
    edges = torch.randint(atoms, (2, bonds), device=device)

    def step():
        layer.zero_grad()
        y = x
        for _ in range(3):
            y = layer(y, edges, features).tanh()
        y.square().mean().backward()
        return layer.bias.grad

    return step
