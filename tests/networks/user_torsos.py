"""Modules as users write them."""

import flax.linen as nn
import jax.numpy as jnp


class Plain(nn.Module):
    @nn.compact
    def __call__(self, observations):
        return nn.tanh(nn.Dense(8)(observations))


class WithDropout(nn.Module):
    @nn.compact
    def __call__(self, observations, train):
        return nn.Dropout(0.5, deterministic=not train)(nn.Dense(32)(observations))


class WithMemory(nn.Module):
    @nn.nowrap
    def initial_state(self, batch):
        return jnp.ones((batch, 4)), jnp.zeros((batch, 4))

    @nn.compact
    def __call__(self, state, observations):
        return nn.LSTMCell(4)(state, observations)


class AlwaysDropping(nn.Module):
    @nn.compact
    def __call__(self, observations):
        return nn.Dropout(0.5, deterministic=False)(observations)


class WithBatchNorm(nn.Module):
    @nn.compact
    def __call__(self, observations, train):
        return nn.BatchNorm(use_running_average=not train)(observations)


class ForgetsTheBatch(nn.Module):
    @nn.compact
    def __call__(self, observations):
        return nn.Dense(8)(observations.reshape(-1))
