"""The rows for tensor-parallel models."""

ROWS = {
    "opdeck.inject._parallel._hooks.Column": "opdeck.parallel.layers.linear:Column",
    "opdeck.inject._parallel._hooks.Entrance": "opdeck.parallel.layers.linear:Entrance",
    "opdeck.inject._parallel._hooks.GatheredColumn": "opdeck.parallel.layers.linear:GatheredColumn",
    "opdeck.inject._parallel._hooks.Lookup": "opdeck.parallel.layers.linear:Lookup",
    "opdeck.inject._parallel._hooks.Row": "opdeck.parallel.layers.linear:Row",
    "opdeck.inject._parallel._policy.Policy": "opdeck.parallel.planning.policy:Policy",
    "opdeck.inject._parallel._shard._refuse": "opdeck.parallel.parallelize:_refuse",
    "opdeck.inject._parallel._team.Team": "opdeck.parallel.collectives.group:TensorParallelGroup",
    "opdeck.parallel._cuts.Cut": "opdeck.parallel.shards.spec:ShardSpec",
    "opdeck.parallel._hooks.Column": "opdeck.parallel.layers.linear:Column",
    "opdeck.parallel._hooks.GatheredColumn": "opdeck.parallel.layers.linear:GatheredColumn",
    "opdeck.parallel._hooks.Lookup": "opdeck.parallel.layers.linear:Lookup",
    "opdeck.parallel._hooks.Row": "opdeck.parallel.layers.linear:Row",
    "opdeck.parallel._placing._after_loading": "opdeck.parallel.shards.placement:_after_loading",
    "opdeck.parallel._policy.Policy": "opdeck.parallel.planning.policy:Policy",
    "opdeck.parallel._scope.Entrance": "opdeck.parallel.shards.scope:Entrance",
    "opdeck.parallel._scope.Scope": "opdeck.parallel.shards.scope:Scope",
    "opdeck.parallel._shard._refuse": "opdeck.parallel.parallelize:_refuse",
    "opdeck.parallel._state._StateHooks": "opdeck.parallel.shards.state_dict:_StateHooks",
    "opdeck.parallel._team.Team": "opdeck.parallel.collectives.group:TensorParallelGroup",
}
