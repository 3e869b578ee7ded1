{# Ends the parameters of `main`, and opens its body with `thread`. #}
{% if by_subgroups %}
    @builtin(subgroup_id) team: u32, @builtin(num_subgroups) teams: u32,
    @builtin(subgroup_invocation_id) member: u32,
) {
    // Nothing says how subgroups lie in a workgroup, so threads are numbered by them. Some drivers overstate their size.
    let team_size = THREADS / teams;
    let thread = team * team_size + member;
{% else %}
    @builtin(local_invocation_index) thread: u32,
) {
{% endif %}
