// Cooperative matrices, of which a subgroup holds one together. A workgroup's subgroups are called teams.
enable f16;
enable wgpu_cooperative_matrix;
// The compiler cannot see that a loop's counter is the same in all threads.
diagnostic(off, derivative_uniformity);

const SIDE = {{ coop_side }}u;
const TEAMS = {{ teams }}u;
// A driver may choose smaller subgroups. The further teams then repeat the work of the first.
const THREADS = TEAMS * {{ most_subgroup }}u;

alias Left = coop_mat{{ coop_side }}x{{ coop_side }}<f16, A>;
alias Right = coop_mat{{ coop_side }}x{{ coop_side }}<f16, B>;
alias Sum = coop_mat{{ coop_side }}x{{ coop_side }}<f32, C>;

// A fragment takes its type from the memory that it is loaded from, so that must be made of these.
alias Four = vec4<f16>;
