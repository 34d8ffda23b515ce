//! `ksr grant` creates an etcd user and a role of the same name, with only the permissions that one program needs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::answer::Answer;
use super::output::{self, Output, Table};
use super::{naming, permissions};
use crate::config::{Schema, Settings};
use crate::etcd::{Error, KeyRange, Password, Permission};
use crate::keyspace::{PODS_BY_NODE, firewall, is_dns_name};
use crate::reflector::{PrefixKind, Reflector, every_built_in};

const WRITER: &str = "ksr";
const AUTH_IS_OFF: &str = "warning: etcd's authentication is off, so it ignores all roles; \
    give it a user root with the role root, and run `etcdctl auth enable`";

#[derive(Args)]
pub struct Request {
    #[command(subcommand)]
    program: Program,
}

#[derive(Subcommand)]
enum Program {
    /// For ksr itself, with these settings
    Reflector {
        #[command(flatten)]
        options: Options,
    },
    /// For a program that reads whole kinds
    Reader {
        /// Such as services, firewall, or a custom reflector's name
        #[arg(required = true, value_delimiter = ',')]
        kinds: Vec<String>,
        #[command(flatten)]
        options: Options,
    },
    /// For one node's agent, which gets only its own part of firewall, pods-by-node and nodes
    Node {
        /// The node's name
        node: String,
        /// All the v1 kinds and custom reflectors that the agent reads
        #[arg(default_values = [firewall::FOLDER, PODS_BY_NODE], value_delimiter = ',')]
        kinds: Vec<String>,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(Args)]
struct Options {
    /// The name of the user and of its role [default: ksr, or the node's name; a reader has none]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// A file with the new user's password; without it, the user needs a certificate with its name as the common name
    #[arg(long, value_name = "FILE")]
    user_password_file: Option<PathBuf>,
    /// Print the etcdctl commands, and leave etcd alone
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn grant(settings: &Settings, reflectors: &[Rc<Reflector>], request: Request) -> Result<Answer> {
    let (default_user, permissions, options) = match request.program {
        Program::Reflector { options } => (Some(WRITER.to_owned()), permissions::for_writer(reflectors), options),
        Program::Reader { kinds, options } => {
            let chosen = choose(settings, &settings.schemas, reflectors, &kinds)?;
            (None, permissions::for_reader(&chosen, None), options)
        }
        Program::Node { node, kinds, options } => {
            ensure!(is_dns_name(&node), "no node can be called {node:?}; give its name as kubectl shows it");
            let permissions =
                permissions::for_reader(&choose(settings, &[Schema::V1], reflectors, &kinds)?, Some(&node));
            // A node that is called ksr must not get the writer's user by default.
            (Some(node).filter(|node| node != WRITER), permissions, options)
        }
    };
    let Some(user) = options.user.clone().or(default_user) else { bail!("name the etcd user with --user") };
    ensure!(user != "root", "--user: root is etcd's administrator; choose another name");
    let is_plain = !user.is_empty() && !user.starts_with('-') && !user.contains(|char: char| char.is_control());
    ensure!(is_plain, "--user: {user:?} is not a name; choose one such as \"dns\"");

    if !options.print {
        let password = options.user_password_file.clone().map(read_password).transpose()?;
        create(settings, &user, password.as_deref(), &permissions).await.map_err(|error| match error {
            Error::Denied => {
                anyhow!("etcd lets only an administrator change roles; connect as a user with the role root, and not through ksr's gateway")
            }
            other => other.into(),
        })?;
    }
    if options.output.is_json() {
        let describe = |each: &Permission| json!({"access": each.access.name(), "key": each.keys.start(), "prefix": is_prefix(each)});
        output::json(&json!({"user": user, "permissions": Vec::from_iter(permissions.iter().map(describe))}))?;
    } else if options.print {
        print_commands(&user, options.user_password_file.is_some(), &permissions)?;
    } else {
        let row = |each: &Permission| {
            let keys = format!("{}{}", each.keys.start(), if is_prefix(each) { "*" } else { "" });
            vec![user.clone(), each.access.name().to_owned(), keys]
        };
        Table::default().print(&["USER", "ACCESS", "KEYS"], permissions.iter().map(row))?;
    }
    Ok(Answer::Yes)
}

/// A built-in kind counts even if these settings turn it off, because the settings of the running ksr may differ.
fn choose(
    settings: &Settings,
    schemas: &[Schema],
    reflectors: &[Rc<Reflector>],
    kinds: &[String],
) -> Result<Vec<Rc<Reflector>>> {
    let mut known = Vec::from_iter(schemas.iter().flat_map(|schema| every_built_in(*schema, settings)).map(Rc::new));
    known.extend(reflectors.iter().filter(|each| each.storage.prefix_kind != PrefixKind::BuiltIn).cloned());
    let hint = if schemas.contains(&Schema::V1) { "" } else { " (for a kind of the v1 schema, add --schema v1)" };
    kinds
        .iter()
        .map(|kind| naming::one(settings, &known, &kind.to_lowercase()).map_err(|why| anyhow!("{why}{hint}")))
        .collect()
}

fn read_password(file: PathBuf) -> Result<String> {
    let password = Password::File(file.clone()).reveal().map_err(|why| anyhow!("--user-{why}"))?;
    ensure!(!password.is_empty(), "--user-password-file: {} is empty; put the password in it", file.display());
    Ok(password)
}

/// Nothing is taken away from a user or a role that exists, because other programs may depend on it.
async fn create(
    settings: &Settings,
    user: &str,
    password: Option<&str>,
    permissions: &BTreeSet<Permission>,
) -> Result<(), Error> {
    let connection = settings.etcd.connect(settings.cluster_prefix.path()).await?;
    let other_keys = connection.grant_role(user, permissions).await?;
    if !other_keys.is_empty() {
        let keys = other_keys.join(", ");
        output::note(&format!("warning: the role {user} allows more, at {keys}; `etcdctl role get {user}` shows what"));
    }
    if !connection.add_user(user, password).await? && password.is_some() {
        output::note(&format!(
            "warning: the user {user} exists, and keeps its password; `etcdctl user passwd` sets one"
        ));
    }
    let other_roles = connection.give_role(user, user).await?;
    if !other_roles.is_empty() {
        output::note(&format!("warning: the user {user} also has these roles: {}", other_roles.join(", ")));
    }
    if connection.is_auth_off().await {
        output::note(AUTH_IS_OFF);
    }
    Ok(())
}

/// etcdctl asks for the password, so that it is never printed.
fn print_commands(user: &str, has_password: bool, permissions: &BTreeSet<Permission>) -> Result<()> {
    let user = shlex::try_quote(user)?;
    output::line(&format!("etcdctl role add {user}"))?;
    for each in permissions {
        let flag = if is_prefix(each) { " --prefix" } else { "" };
        let keys = shlex::try_quote(each.keys.start())?;
        output::line(&format!("etcdctl role grant-permission {user}{flag} {} {keys}", each.access.name()))?;
    }
    output::line(&format!("etcdctl user add {user}{}", if has_password { "" } else { " --no-password" }))?;
    Ok(output::line(&format!("etcdctl user grant-role {user} {user}"))?)
}

fn is_prefix(permission: &Permission) -> bool {
    matches!(permission.keys, KeyRange::Prefix(_))
}
