# Jumanji's Snake with PQN. Needs the jumanji extra.
total_steps: 1.7e6
env: {id: "jumanji:Snake-v1"}
algorithm: {name: pqn}
