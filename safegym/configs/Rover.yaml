plot: {axes: [heading, v]}
