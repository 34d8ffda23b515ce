//! `installer PREFIX PACKAGE=VERSION...` installs packages from conda-forge, with what they need.

use rattler::install::Installer;
use rattler_conda_types::{Channel, ChannelConfig, MatchSpec, ParseStrictness, Subdir};
use rattler_repodata_gateway::Gateway;
use rattler_solve::{SolverImpl, SolverTask, resolvo::Solver};
use rattler_virtual_packages::{VirtualPackage, VirtualPackageOverrides};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let prefix = args.next().ok_or("usage: installer PREFIX PACKAGE=VERSION...")?;
    let specs: Vec<MatchSpec> =
        args.map(|spec| MatchSpec::from_str(&spec, ParseStrictness::Lenient)).collect::<Result<_, _>>()?;

    let channel = Channel::from_str("conda-forge", &ChannelConfig::default_with_root_dir(".".into()))?;
    let platform = Subdir::current().ok_or("conda-forge has no packages for this platform")?;
    let index = Gateway::new().query([channel], [platform, Subdir::NoArch], specs.clone()).recursive(true).await?;

    let machine = VirtualPackage::detect(&VirtualPackageOverrides::default(), None)?;
    let virtual_packages = machine.into_iter().map(Into::into).collect();
    let solution = Solver.solve(SolverTask { virtual_packages, specs, ..SolverTask::from_iter(index.iter()) })?;
    Installer::new().install(prefix, solution.records).await?;
    Ok(())
}
