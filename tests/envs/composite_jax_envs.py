"""The tasks of `composite_envs` in JAX, kept apart so that workers need not import it."""

import jax
import jax.numpy as jnp

from tests.envs.composite_envs import BOARD, ORDER_MASK, ORDERS, PAY, Board, order_reward
from tests.tiny_envs import Tiny


class JaxOrders(Tiny):
    def action_space(self, params=None):
        return ORDERS

    def action_mask(self, state, params):
        return ORDER_MASK

    def see(self, state, params):
        return jnp.ones(1)

    def move(self, key, state, action, params):
        return state.place, order_reward(action), True


class JaxBoard(Tiny):
    def action_space(self, params=None):
        return Board.action_space

    def see(self, state, params):
        return jax.tree.map(jnp.asarray, BOARD)

    def move(self, key, state, action, params):
        return state.place, jnp.asarray(PAY)[action[0], action[1]], True
