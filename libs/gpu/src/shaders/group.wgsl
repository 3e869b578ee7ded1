// Sorts the pairs of token and expert by expert, and cuts each expert's pairs into the products' jobs.

const THREADS = 256u;
const EXPERTS = {{ experts }}u;

// `jobs` are dispatched, and those that are left over get no pairs.
struct Args { pairs: u32, job_size: u32, jobs: u32 }
var<immediate> args: Args;

var<storage, read> routes: array<vec2u>;
var<storage, read_write> order: array<u32>;
// An expert, its first place in `order`, and a count.
var<storage, read_write> jobs: array<vec4u>;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> next: array<atomic<u32>, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    for (var job = thread; job < args.jobs; job += THREADS) {
        jobs[job] = vec4u();
    }
    workgroupBarrier();
    for (var pair = thread; pair < args.pairs; pair += THREADS) {
        atomicAdd(&counts[routes[pair].x], 1u);
    }
    storageBarrier();
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var first = 0u;
        var job = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let count = atomicLoad(&counts[earlier]);
            first += count;
            job += (count + args.job_size - 1u) / args.job_size;
        }
        atomicStore(&next[expert], first);
        let count = atomicLoad(&counts[expert]);
        for (var done = 0u; done < count; done += args.job_size) {
            jobs[job + done / args.job_size] = vec4u(expert, first + done, min(args.job_size, count - done), 0u);
        }
    }
    workgroupBarrier();
    for (var pair = thread; pair < args.pairs; pair += THREADS) {
        order[atomicAdd(&next[routes[pair].x], 1u)] = pair;
    }
}
