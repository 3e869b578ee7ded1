//! The flags that say who may use the server.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use jitllm_gateway::{Access, AllowedSites, ImageHosts, Key, Keys};

use crate::{args, key_file};

/// Keys are plain strings to the parser, which would quote a value that it refused.
#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// A key for using the models: KEY [label=NAME] [weight=N] [max-requests=N]
    /// [tokens-per-minute=N] [min-priority=N]. Repeatable, or split by commas
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file with one such key on each line, which `reload` reads again. Repeatable
    #[arg(long, value_name = "FILE")]
    api_key_file: Vec<PathBuf>,
    /// The key for the control API, which needs it whenever any key is set
    #[arg(long, value_name = "KEY")]
    admin_key: Option<String>,
    /// A file that holds it
    #[arg(long, value_name = "FILE")]
    admin_key_file: Option<PathBuf>,
    /// Allow an address off loopback without an API key, so that anyone who reaches it can use the
    /// server
    #[arg(long)]
    pub no_auth: bool,
    /// Let pages of this origin call the server, or of all with *. Repeatable
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// On loopback, also accept this Host header, as from a proxy. Repeatable
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Fetch the images whose URLs name this host, or HOST:PORT. Repeatable
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow_image_host: Vec<String>,
}

const SPLIT_NUMBER: &str = "a comma begins another key, even inside a number; write 60000 or 1.5";

/// The settings whose number a comma seems to have split, as in `tokens-per-minute=60,000`.
fn split_settings(given: &[String]) -> impl Iterator<Item = &str> {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    given.windows(2).filter_map(move |pair| {
        let (_, setting) = pair[0].rsplit_once(char::is_whitespace)?;
        let (name, value) = setting.split_once('=')?;
        let rest = pair[1].split(char::is_whitespace).next()?;
        (is_digits(value) && is_digits(rest) && rest.len() <= 3).then_some(name)
    })
}

fn read_keys(flag: &str, given: &[String], files: &[PathBuf]) -> Result<Vec<Key>, String> {
    // The number's end would become a key that anyone can guess. After any other setting, such a
    // list is valid in a released configuration, so it only gets a warning.
    if split_settings(given).any(|name| matches!(name, "weight" | "tokens-per-minute")) {
        return Err(format!("-{flag}: {SPLIT_NUMBER}"));
    }
    let mut keys = Vec::new();
    for line in given {
        keys.push(Key::parse(line).map_err(|why| format!("-{flag}: {why}"))?);
    }
    for path in files {
        let place = format!("-{flag}-file {}", path.display());
        for (number, line) in key_file::lines(path).map_err(|why| format!("{place}: {why}"))? {
            keys.push(Key::parse(&line).map_err(|why| format!("{place}, line {number}: {why}"))?);
        }
    }
    Ok(keys)
}

impl AccessFlags {
    /// Checks what can be checked without reading a file.
    pub fn check_usage(&self, address: SocketAddr) -> Result<(), String> {
        read_keys("api-key", &self.api_key, &[])?;
        read_keys("admin-key", self.admin_key.as_slice(), &[])?;
        self.sites(address)?;
        ImageHosts::new(&self.allow_image_host)?;
        if !address.ip().to_canonical().is_loopback()
            && !self.no_auth
            && self.api_key.is_empty()
            && self.api_key_file.is_empty()
        {
            return Err(format!(
                "-addr {address} would let in anyone who can reach it; give -api-key or \
                 -api-key-file, or add -no-auth if that is meant"
            ));
        }
        Ok(())
    }

    /// An empty variable counts as unset, which for a key is rarely what was meant.
    pub fn warn_of_empty_keys() {
        for name in ["api-key", "api-key-file", "admin-key", "admin-key-file"].map(args::variable) {
            if std::env::var_os(&name).is_some_and(|value| value.is_empty()) {
                tracing::warn!("{name} is empty, so it sets no key; give it a value, or unset it");
            }
        }
    }

    pub fn warn_of_split_numbers(&self) {
        if split_settings(&self.api_key).next().is_some() {
            tracing::warn!(
                "-api-key has a key of a few digits, which anyone can guess: {SPLIT_NUMBER}"
            );
        }
    }

    fn sites(&self, address: SocketAddr) -> Result<AllowedSites, String> {
        AllowedSites::new(
            address.ip().to_canonical().is_loopback(),
            &self.allow_host,
            &self.allow_origin,
        )
    }

    pub fn read(&self, address: SocketAddr) -> Result<Access, String> {
        let api = read_keys("api-key", &self.api_key, &self.api_key_file)?;
        let admin = read_keys(
            "admin-key",
            self.admin_key.as_slice(),
            self.admin_key_file.as_slice(),
        )?;
        Ok(Access {
            keys: Keys::new(api, admin)?,
            sites: self.sites(address)?,
            image_hosts: ImageHosts::new(&self.allow_image_host)?,
        })
    }
}
