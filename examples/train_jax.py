"""Plain JAX: python train_jax.py"""

import jax
import jax.numpy as jnp

import h5feed


def loss_of(params, batch):
    pixels = batch["images"].reshape(-1, 256) / 128 - 1
    log_chances = jax.nn.log_softmax(pixels @ params["weights"] + params["bias"])
    return -jnp.take_along_axis(log_chances, batch["labels"][:, None], axis=1).mean()


@jax.jit
def step(params, batch):
    loss, gradients = jax.value_and_grad(loss_of)(params, batch)
    return jax.tree.map(lambda param, gradient: param - 0.5 * gradient, params, gradients), loss


# With `drop_last` all batches have one shape, so `step` is compiled once.
train = h5feed.open("patterns.h5", items="/train")
loader = h5feed.Loader(train, batch_size=64, shuffle=True, drop_last=True)

params = {"weights": jnp.zeros((256, 10)), "bias": jnp.zeros(10)}
for epoch in range(3):
    for batch in loader:  # A plain dict of NumPy arrays, which `jit` takes as it is.
        params, loss = step(params, batch)
    print(f"epoch {epoch}  loss: {loss:.3f}")
