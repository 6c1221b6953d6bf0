# MinAtar's Freeway with PQN.
total_steps: 1e6
env: {id: Freeway-MinAtar}
algorithm: {name: pqn}
