//! The hosts from which the server fetches images. Any other URL would let a client reach whatever
//! the server can.

use reqwest::Url;

#[derive(Clone, Default)]
pub struct ImageHosts(Vec<(String, Option<u16>)>);

/// The name is spelled as a URL's parser leaves it, so that both sides compare alike.
fn parse(given: &str) -> Option<(String, Option<u16>)> {
    let (name, port) = match given.rsplit_once(':').filter(|_| !given.ends_with(']')) {
        Some((name, port)) => (name, Some(port.parse().ok()?)),
        None => (given, None),
    };
    let url = Url::parse(&format!("http://{name}:1")).ok()?;
    let is_name = url.port() == Some(1) && !name.contains(['*', '@', '/']);
    Some((url.host_str().filter(|_| is_name)?.to_owned(), port))
}

impl ImageHosts {
    pub fn new(hosts: &[String]) -> Result<Self, String> {
        let parse = |host: &String| {
            parse(host.trim()).ok_or_else(|| {
                format!(
                    "-allow-image-host `{host}` is no host; write one such as images.example.com \
                     or images.example.com:8443"
                )
            })
        };
        hosts.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// A host that is named without a port is allowed on all.
    pub(crate) fn allows(&self, url: &Url) -> bool {
        self.0.iter().any(|(name, port)| {
            url.host_str() == Some(name) && (port.is_none() || *port == url.port_or_known_default())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_host_and_port_match() {
        let named = ["Img.example", "cdn.example:443", "[::1]"].map(String::from);
        let hosts = ImageHosts::new(&named).unwrap();
        for (url, is_allowed) in [
            ("http://IMG.example:81/a", true),
            ("https://cdn.example/a", true),
            ("http://[::1]:81/a", true),
            ("http://cdn.example/a", false),
            ("http://a.img.example/a", false),
            ("http://img.example.other.example/a", false),
            ("http://img.example@other.example/a", false),
        ] {
            assert_eq!(hosts.allows(&url.parse().unwrap()), is_allowed, "{url}");
        }
        for wrong in ["*", "", "https://img.example", "img.example/a", "a:b"] {
            assert!(ImageHosts::new(&[wrong.into()]).is_err(), "{wrong}");
        }
    }
}
