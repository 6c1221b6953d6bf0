# Swing a two-link arm above the bar with REINFORCE.
total_steps: 3e6
stop_at_return: -79  # Solved is -100, but a policy that has only just reached it may score less.
env: {id: Acrobot-v1}
algorithm: {name: reinforce}
