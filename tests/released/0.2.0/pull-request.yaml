rules: [{metric: contains, max_regressions: 0}]
