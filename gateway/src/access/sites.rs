//! Keeps web pages from using a server on loopback, directly or through a name that they point
//! there.

use std::net::IpAddr;

use crate::error::{ApiError, ErrorCode, excerpt};

#[derive(Clone, Default)]
pub struct AllowedSites {
    is_loopback: bool,
    hosts: Vec<String>,
    origins: Vec<String>,
}

fn without_port(host: &str) -> &str {
    let name = host
        .rsplit_once(':')
        .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
    name.map_or(host, |(name, _)| name).trim_end_matches('.')
}

fn is_loopback(name: &str) -> bool {
    let address = name
        .trim_start_matches('[')
        .trim_end_matches(']')
        .parse::<IpAddr>();
    name == "localhost" || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

impl AllowedSites {
    /// `*` stands for every host, or every origin.
    pub fn new(is_loopback: bool, hosts: &[String], origins: &[String]) -> Result<Self, String> {
        let normalize = |name: &String| name.trim().trim_end_matches('/').to_ascii_lowercase();
        let hosts: Vec<_> = hosts.iter().map(normalize).collect();
        let origins: Vec<_> = origins.iter().map(normalize).collect();
        let is_name = |name: &str| !name.is_empty() && !name.contains(['/', '*', ' ']);
        if let Some(host) = hosts.iter().find(|host| *host != "*" && !is_name(host)) {
            return Err(format!(
                "-allow-host `{host}` is no host; write a name such as llm.example.com, or *"
            ));
        }
        let is_origin = |origin: &str| {
            ["*", "null"].contains(&origin)
                || origin
                    .split_once("://")
                    .is_some_and(|(_, host)| is_name(host))
        };
        if let Some(origin) = origins.iter().find(|origin| !is_origin(origin)) {
            return Err(format!(
                "-allow-origin `{origin}` is no origin; write one such as http://localhost:3000, \
                 or *"
            ));
        }
        Ok(Self {
            is_loopback,
            hosts,
            origins,
        })
    }

    /// Returns whether pages of this origin may read replies.
    pub(crate) fn allows_origin(&self, origin: &str) -> bool {
        self.origins
            .iter()
            .any(|listed| listed == "*" || listed.eq_ignore_ascii_case(origin))
    }

    pub(crate) fn check(&self, host: Option<&str>, origin: Option<&str>) -> Result<(), ApiError> {
        if !self.is_loopback {
            return Ok(());
        }
        let refusal = |header: &str, code, value: &str| {
            let value = excerpt(value);
            let flag = header.to_lowercase();
            let message = format!(
                "the {header} `{value}` is foreign to this server; permit it with -allow-{flag}"
            );
            Err(ApiError::new(code, message))
        };
        let host = host.map(str::to_ascii_lowercase);
        let is_known = |host: &str| {
            is_loopback(without_port(host))
                || self
                    .hosts
                    .iter()
                    .any(|listed| ["*", host, without_port(host)].contains(&listed.as_str()))
        };
        let is_own = |origin: &str| {
            origin
                .split_once("://")
                .zip(host.as_ref())
                .is_some_and(|((_, page), host)| page.eq_ignore_ascii_case(host))
        };
        if let Some(host) = &host
            && !is_known(host)
        {
            return refusal("Host", ErrorCode::ForeignHost, host);
        }
        if let Some(origin) = origin
            && !self.allows_origin(origin)
            && !is_own(origin)
        {
            return refusal("Origin", ErrorCode::ForeignOrigin, origin);
        }
        Ok(())
    }
}
