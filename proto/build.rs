//! Generates the Rust code of the two protocols.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let files = ["pager.proto", "worker.proto"];
    for file in files {
        println!("cargo::rerun-if-changed={file}");
    }
    tonic_prost_build::configure()
        .build_transport(false)
        // Choices and resubmissions share an image.
        .bytes(".jitllm.worker.Tile.pixels")
        .compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
