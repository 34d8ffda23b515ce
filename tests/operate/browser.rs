//! Drives a headless Firefox over WebDriver on loopback.

use std::process::Command;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use harness::reqwest::{Client, Method};
use harness::{Process, eventually, eventually_within, free_port, tool};
use serde_json::{Value, json};
use tempfile::TempDir;

/// With these preferences, Firefox resolves no name and makes no background requests.
const PREFERENCES: &[(&str, &str)] = &[
    ("network.dns.disabled", "true"),
    ("network.trr.mode", "5"),
    ("network.proxy.type", "0"),
    ("network.captive-portal-service.enabled", "false"),
    ("network.connectivity-service.enabled", "false"),
    ("app.normandy.enabled", "false"),
    ("app.update.disabledForTesting", "true"),
    ("browser.newtabpage.enabled", "false"),
    ("browser.region.update.enabled", "false"),
    ("browser.region.network.url", "''"),
    ("browser.safebrowsing.malware.enabled", "false"),
    ("browser.safebrowsing.phishing.enabled", "false"),
    ("browser.startup.homepage_override.mstone", "'ignore'"),
    ("browser.startup.page", "0"),
    ("datareporting.healthreport.uploadEnabled", "false"),
    ("datareporting.policy.dataSubmissionEnabled", "false"),
    ("dom.push.connection.enabled", "false"),
    ("extensions.getAddons.cache.enabled", "false"),
    ("extensions.update.enabled", "false"),
    ("media.gmp-manager.updateEnabled", "false"),
    ("services.settings.server", "'data:,#remote-settings-dummy/v1'"),
];

pub struct Browser {
    session: String,
    _driver: Process,
    _firefox: Process,
    _profile: TempDir,
}

impl Browser {
    /// Firefox is started here and not by the driver, so that it ends with a test that fails.
    pub async fn start() -> Self {
        let profile = TempDir::new().unwrap();
        let driver_port = free_port();
        let firefox_port = free_port().to_string();
        let preferences = PREFERENCES.iter().copied().chain([("marionette.port", firefox_port.as_str())]);
        let lines: Vec<_> = preferences.map(|(name, value)| format!("user_pref('{name}', {value});\n")).collect();
        std::fs::write(profile.path().join("user.js"), lines.concat()).unwrap();

        let program = tool("firefox").read_link().unwrap();
        let prefix = program.ancestors().nth(2).unwrap();
        // The program on PATH is a wrapper, and killing that would leave Firefox running.
        let mut firefox = Command::new(prefix.join("bin/FirefoxApp/firefox"));
        firefox.env_clear().env("HOME", profile.path()).env("LD_LIBRARY_PATH", prefix.join("lib"));
        firefox.env("FONTCONFIG_PATH", prefix.join("etc/fonts")).env("MOZ_REMOTE_SETTINGS_DEVTOOLS", "1");
        let firefox = Process::spawn(firefox.args(["--headless", "--marionette", "--profile"]).arg(profile.path()));
        let mut driver = Command::new(tool("geckodriver"));
        driver.env_clear().args(["--host=127.0.0.1", "--connect-existing", "--marionette-port", &firefox_port]);
        let driver = Process::spawn(driver.arg(format!("--port={driver_port}")));

        for port in [firefox_port, driver_port.to_string()] {
            eventually("Firefox and its driver listen", async || {
                assert!(!firefox.has_exited() && !driver.has_exited(), "Firefox or its driver has exited");
                std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_ok()
            })
            .await;
        }
        let sessions = format!("http://127.0.0.1:{driver_port}/session");
        let session = send(Method::POST, &sessions, json!({"capabilities": {}})).await;
        let session = format!("{sessions}/{}", session["sessionId"].as_str().unwrap());
        Self { session, _driver: driver, _firefox: firefox, _profile: profile }
    }

    pub async fn open(&self, url: &str, width: u32) {
        send(Method::POST, &format!("{}/window/rect", self.session), json!({"width": width, "height": 600})).await;
        send(Method::POST, &format!("{}/url", self.session), json!({"url": url})).await;
    }

    /// Returns the value of a JavaScript expression in the page.
    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = format!("return document.readyState == 'complete' ? {expression} : null");
        self.ask(Method::POST, "execute/sync", json!({"script": script, "args": []})).await
    }

    /// Returns a PNG of the whole page.
    pub async fn screenshot(&self) -> Vec<u8> {
        let encoded = self.ask(Method::GET, "moz/screenshot/full", Value::Null).await;
        BASE64_STANDARD.decode(encoded.as_str().unwrap()).unwrap()
    }

    /// The page refreshes itself, and there is no answer while it does.
    async fn ask(&self, method: Method, command: &str, body: Value) -> Value {
        let url = format!("{}/{command}", self.session);
        let answer = async || match try_send(method.clone(), &url, body.clone()).await? {
            Value::Null => Err("null".to_owned()),
            value => Ok(value),
        };
        eventually_within(Duration::from_secs(90), "the page answers", answer).await
    }
}

async fn send(method: Method, url: &str, body: Value) -> Value {
    try_send(method, url, body).await.unwrap()
}

async fn try_send(method: Method, url: &str, body: Value) -> Result<Value, String> {
    let request = Client::builder().no_proxy().build().unwrap().request(method, url);
    let request = if body.is_null() {
        request
    } else {
        request.header("content-type", "application/json").body(body.to_string())
    };
    let reply = request.send().await.unwrap();
    let status = reply.status();
    let text = reply.text().await.unwrap();
    if status.is_success() { Ok(serde_json::from_str::<Value>(&text).unwrap()["value"].take()) } else { Err(text) }
}
