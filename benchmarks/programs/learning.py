"""e3nn, and transformers' models with random weights and eager attention."""


def _model(name, device, **sizes):
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(name, vocab_size=8000, **sizes)
    kind = transformers.AutoModelForCausalLM
    return kind.from_config(config, attn_implementation="eager").to(device).eval()


def _tokens(shape, device):
    import torch

    return torch.randint(5, 8000, shape, generator=torch.Generator().manual_seed(0)).to(device)


def _llama(device):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
    return _model("llama", device, num_attention_heads=8, num_key_value_heads=2, **sizes)


def _training(model, tokens):
    def step():
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        return model.get_input_embeddings().weight.grad.sum(0)

    return step


def _generation(model, prompts, count):
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    return lambda: model.generate(prompts, **options).logits[-1]


def llama_generation(device):
    """48 tokens for each of four prompts of 64."""
    return _generation(_llama(device), _tokens((4, 64), device), 48)


def gpt2_generation(device):
    """32 tokens for each of eight prompts of 16, from layers that call addmm."""
    model = _model("gpt2", device, n_embd=768, n_layer=4, n_head=12)
    return _generation(model, _tokens((8, 16), device), 32)


def experts_training(device):
    """A step of a mixture of 64 experts, on four sequences of 128 tokens."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = _model("qwen3_moe", device, num_experts=64, num_experts_per_tok=4, **sizes, **heads)
    return _training(model, _tokens((4, 128), device))


def llama_training(device):
    """A step on four sequences of 256 tokens."""
    return _training(_llama(device), _tokens((4, 256), device))


def xlnet_training(device):
    """The same for a model whose attention is written with einsum."""
    model = _model("xlnet", device, d_model=384, n_layer=3, n_head=6, d_inner=1024)
    return _training(model, _tokens((4, 256), device))


def tensor_products(device):
    """Forces from an equivariant tensor product with weights for each of 2,000 edges."""
    import torch
    from e3nn import o3

    torch.manual_seed(0)
    features, harmonics = o3.Irreps("16x0e + 16x1o + 16x2e"), o3.Irreps.spherical_harmonics(2)
    product = o3.FullyConnectedTensorProduct(features, harmonics, features, shared_weights=False)
    product = product.to(device)
    x, weights = (torch.randn(2000, n).to(device) for n in (features.dim, product.weight_numel))
    edges = torch.randn(2000, 3).to(device).requires_grad_()

    def forces():
        y = o3.spherical_harmonics(harmonics, edges, normalize=True)
        return torch.autograd.grad(product(x, y, weights).square().sum(), edges)[0]

    return forces
