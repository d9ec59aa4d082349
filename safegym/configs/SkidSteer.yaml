plot: {axes: [theta, v]}
